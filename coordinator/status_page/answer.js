// One job as it runs: its progress, its first choice's text, and what that cost.

import { html, setText, smallButton } from "./dom.js";
import { count, decimal, duration, plural, stage } from "./format.js";
import { cancelJob, jobEvents } from "./server.js";
import { supportMap } from "./support_map.js";

function summary({ usage, sfi, choices }) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  const reuse = html("strong", { class: "good" },
    `Reused ${count(cached)} of ${plural(usage.prompt_tokens, "prompt token")}. `);
  const speed = sfi.decode_seconds > 0
    ? ` at ${decimal((usage.completion_tokens - 1) / sfi.decode_seconds)} a second`
    : "";
  return [
    cached > 0 ? reuse : "",
    `Read ${plural(usage.prompt_tokens - cached, "token")} in ${duration(sfi.prefill_seconds)}. `,
    `Wrote ${count(usage.completion_tokens)}${speed}, from `,
    html("mark", {}, `${count(sfi.slow_steps)} slow`),
    ` and ${plural(sfi.fast_steps, "fast step")}.`,
    choices[0].finish_reason === "length" ? " Cut short by max tokens or the context." : "",
    choices.length > 1 ? ` This is the first of ${choices.length} choices.` : "",
  ];
}

export class AnswerView {
  #id;
  #source;
  #pieces = []; // {text, slowAt}: the answer, each with the last slow step before or at it
  #slowAt = 0;
  #isAbandoned = false;

  #reasoning = html("p", { class: "text" });
  #thoughts = html("details", { class: "reasoning", hidden: "" },
    html("summary", {}, "Reasoning"), this.#reasoning);
  #text = html("p", { class: "text output" });
  #bar = html("progress", { "aria-label": "Prompt read", value: 0 });
  #stage = html("span", { class: "note" }, "Starting");
  #running = html("div", {}, this.#bar,
    html("div", { class: "row spread" }, this.#stage, smallButton("Cancel", () => this.#cancel())));
  #problem = html("p", { class: "error", role: "alert" });
  #ending = html("p", { class: "note", role: "status" });

  node = html("div", { class: "answer", tabindex: -1 },
    this.#thoughts, this.#text, this.#running, this.#problem, this.#ending);

  // `source` is {documents, prompt}, where this page made the prompt.
  constructor(id, source = null) {
    this.#id = id;
    this.#source = source;
  }

  // Resolves to the answer, or to null if there is none. `saved` is an answer that the page kept,
  // which is shown if the server no longer has the job.
  async follow(saved = null) {
    try {
      for await (const [name, data] of jobEvents(this.#id)) {
        if (this.#isAbandoned) break;
        if (name === "progress") this.#showProgress(data);
        if (name === "text" && data.index === 0) this.#addText(data);
        if (name === "restart") this.#restart();
        if (name === "lost") setText(this.#stage, "The job goes on when the server is back");
        if (name === "done") return this.#finish(data);
      }
    } catch (error) {
      if (saved && error.code === "job_not_found") {
        this.#text.textContent = saved;
        this.#ending.textContent = "The server no longer has this job. This is the page's copy.";
      } else {
        this.#problem.textContent = error.message;
      }
    } finally {
      if (this.#running.contains(document.activeElement)) this.node.focus();
      this.#running.remove();
    }
    return null;
  }

  // Stops following. The job goes on.
  abandon() {
    this.#isAbandoned = true;
  }

  async #cancel() {
    this.#problem.textContent = await cancelJob(this.#id);
  }

  #showProgress(progress) {
    this.#bar.value = progress.prefilled_tokens / progress.prompt_tokens;
    setText(this.#stage, progress.held ?? stage(progress.status, progress));
  }

  #addText({ text, reasoning, tool_calls = [], slow_at = [] }) {
    const shown = (part) =>
      slow_at.length > 0 ? html("mark", { title: "From a slow step" }, part) : part;
    this.#slowAt = slow_at.at(-1) ?? this.#slowAt;
    if (reasoning) {
      this.#thoughts.hidden = false;
      this.#reasoning.append(shown(reasoning));
    }
    if (text) {
      this.#text.append(shown(text));
      this.#pieces.push({ text, slowAt: this.#slowAt });
    }
    for (const { function: call } of tool_calls) {
      this.#text.append(call.name ? `\nCalls ${call.name} with ` : "", call.arguments);
    }
  }

  #restart() {
    this.#pieces = [];
    this.#slowAt = 0;
    this.#reasoning.replaceChildren();
    this.#text.replaceChildren();
  }

  #finish({ result, error }) {
    this.#problem.textContent = error ? `The job failed: ${error.message}` : "";
    if (!result) {
      if (!error) this.#ending.textContent = "Cancelled.";
      return null;
    }
    this.#ending.append(...summary(result));
    if (result.sfi.support) this.node.append(supportMap(result, this.#pieces, this.#source));
    return this.#pieces.map((piece) => piece.text).join("");
  }
}
