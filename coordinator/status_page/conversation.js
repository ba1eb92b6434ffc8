// The question form. Each question becomes a job, laid out as `sfi submit` does it.

import { AnswerView } from "./answer.js";
import { clearDocuments, documents } from "./documents.js";
import { byId, html } from "./dom.js";
import { load, save } from "./saved.js";
import { post } from "./server.js";

const SUPPORT_BINS = 128;
const CHAT_TOKENS = 4096; // room to reason
const RAW_TOKENS = 256; // a plain continuation may never end
const LABEL_CHARS = 512; // the server's limit for a value of `metadata`

const form = byId("ask");
// {question, jobId, documentIds, isChat}, and `answer` once the job has ended: its text, or null.
const turns = [];
let isBusy = false;

function option(name) {
  const field = form.elements[name];
  if (field.value === "") return undefined;
  return field.type === "number" ? field.valueAsNumber : field.value;
}

// Gives the fields that make the prompt. The documents come first, so every question about them
// starts with the same pages.
function promptFor(texts, earlier, { question, isChat }) {
  const messages = earlier
    .filter((turn) => typeof turn.answer === "string")
    .flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answer },
    ]);
  messages.push({ role: "user", content: question });
  messages[0].content = texts.map((text) => text.prompt).join("") + messages[0].content;
  if (isChat) return { messages };
  const prompt = messages.map((message) => message.content).join("\n\n");
  return { prompt, split_special_tokens: true };
}

const label = (text) => [...text].slice(0, LABEL_CHARS).join("");

function submit(texts, turn) {
  return post("v1/jobs", {
    url: turn.isChat ? "/v1/chat/completions" : "/v1/completions",
    keep_conversation: true,
    metadata: {
      question: label(turn.question),
      files: label(texts.map((text) => text.name).join(", ")),
    },
    body: {
      ...promptFor(texts, turns, turn),
      temperature: option("temperature"),
      max_tokens: option("max_tokens") ?? (turn.isChat ? CHAT_TOKENS : RAW_TOKENS),
      sfi: {
        mode: option("mode"),
        budget: option("budget"),
        trace: true,
        support_bins: SUPPORT_BINS,
      },
    },
  });
}

// Adds the turn, and resolves when its job has ended. The map can quote the prompt only while the
// turn's documents are all here.
async function show(turn, available) {
  const texts = turn.documentIds.map((id) => available.find((text) => text.id === id));
  const source = texts.every(Boolean)
    ? { documents: texts, prompt: promptFor(texts, turns, turn) }
    : null;
  const view = new AnswerView(turn.jobId, source);
  turns.push(turn);
  byId("turns").append(html("p", { class: "question text" }, turn.question), view.node);
  const answer = await view.follow(turn.answer);
  turn.answer ??= answer;
}

async function ask() {
  const field = byId("question");
  const question = field.value;
  if (question.trim() === "") throw new Error("The question is empty: type one first.");
  const texts = await documents();
  const unread = texts.find((text) => text.prompt === undefined);
  if (unread) throw new Error(`${unread.name} was not read: remove it, and ask again.`);
  const turn = { question, documentIds: texts.map((text) => text.id), isChat: true };
  const job = await submit(texts, turn).catch((error) => {
    if (error.code !== "no_chat_template") throw error;
    turn.isChat = false;
    return submit(texts, turn);
  });
  turn.jobId = job.id;
  if (field.value === question) field.value = "";
  save("turns", [...turns, turn]);
  const ended = show(turn, texts);
  form.scrollIntoView({ block: "nearest" });
  await ended;
  save("turns", turns);
  if (turn.answer === null) field.value ||= question;
}

// Only the last turn can be unfinished. Those before it have their answers already.
async function restore() {
  const [saved, texts] = await Promise.all([load("turns"), documents()]);
  const shown = saved.map((turn) => show(turn, texts));
  if (saved.length === 0 || saved.at(-1).answer !== undefined) return;
  setBusy(true);
  shown.at(-1).then(() => {
    save("turns", turns);
    setBusy(false);
  });
}

function forget() {
  turns.length = 0;
  save("turns", turns);
  byId("turns").replaceChildren();
  setBusy(false);
  byId("question").focus();
}

function setBusy(value) {
  isBusy = value;
  byId("send").setAttribute("aria-disabled", value); // `disabled` would drop the focus
  byId("forget").hidden = value || !byId("turns").hasChildNodes();
  byId("clear").hidden = value;
}

export function acceptQuestions() {
  const restored = restore().then(() => setBusy(isBusy));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    await restored;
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
  byId("forget").addEventListener("click", forget);
  byId("clear").addEventListener("click", () => {
    clearDocuments();
    forget();
  });
}
