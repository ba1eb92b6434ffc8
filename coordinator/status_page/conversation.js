// The question form. Each question becomes a job, laid out as `sfi submit` does it.

import { AnswerView } from "./answer.js";
import { documents } from "./documents.js";
import { byId, html } from "./dom.js";
import { post } from "./server.js";

const SUPPORT_BINS = 128;
const CHAT_TOKENS = 4096; // room to reason
const RAW_TOKENS = 256; // a plain continuation may never end

const form = byId("ask");
const earlier = []; // the messages of answered questions, without the documents
let isBusy = false;

function option(name) {
  const field = form.elements[name];
  if (field.value === "") return undefined;
  return field.type === "number" ? field.valueAsNumber : field.value;
}

// The documents come first, so every question about them starts with the same pages.
function messagesFor(texts, question) {
  const [first, ...rest] = [...earlier, { role: "user", content: question }];
  const content = texts.map((text) => text.prompt).join("") + first.content;
  return [{ ...first, content }, ...rest];
}

// Gives the job, and the fields that make its prompt.
async function submit(messages) {
  const send = async (url, prompt, maxTokens) => {
    const body = {
      ...prompt,
      temperature: option("temperature"),
      max_tokens: option("max_tokens") ?? maxTokens,
      sfi: {
        mode: option("mode"),
        budget: option("budget"),
        trace: true,
        support_bins: SUPPORT_BINS,
      },
    };
    return [await post("v1/jobs", { url, body }), prompt];
  };
  try {
    return await send("/v1/chat/completions", { messages }, CHAT_TOKENS);
  } catch (error) {
    if (error.code !== "no_chat_template") throw error;
    const prompt = messages.map((message) => message.content).join("\n\n");
    return send("/v1/completions", { prompt, split_special_tokens: true }, RAW_TOKENS);
  }
}

async function ask() {
  const field = byId("question");
  const question = field.value;
  if (question.trim() === "") throw new Error("The question is empty: type one first.");
  const texts = await documents();
  const [job, prompt] = await submit(messagesFor(texts, question));
  if (field.value === question) field.value = "";
  const view = new AnswerView(job.id, { documents: texts, prompt });
  byId("turns").append(html("p", { class: "question text" }, question), view.node);
  form.scrollIntoView({ block: "nearest" });
  const answer = await view.follow();
  if (answer === null) field.value ||= question;
  else earlier.push({ role: "user", content: question }, { role: "assistant", content: answer });
}

function setBusy(value) {
  isBusy = value;
  byId("send").setAttribute("aria-disabled", value); // `disabled` would drop the focus
  byId("forget").hidden = value || !byId("turns").hasChildNodes();
}

export function acceptQuestions() {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isBusy) {
      byId("ask-error").textContent = "An answer is on its way: wait for it, or cancel it.";
      return;
    }
    byId("ask-error").textContent = "";
    setBusy(true);
    byId("ask-error").textContent = await ask().then(() => "", (error) => error.message);
    setBusy(false);
  });
  // A browser cannot point at a bad option that is folded away.
  form.addEventListener("invalid", () => (byId("options").open = true), { capture: true });
  byId("question").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  byId("forget").addEventListener("click", () => {
    earlier.length = 0;
    byId("turns").replaceChildren();
    setBusy(false);
    byId("question").focus();
  });
}
