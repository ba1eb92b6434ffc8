// The list of jobs, newest first, whoever submitted them.

import { AnswerView } from "./answer.js";
import { byId, html, keyedList, setText, smallButton } from "./dom.js";
import { count, plural, stage } from "./format.js";
import { cancelJob, get } from "./server.js";

const MAX_LISTED = 1000; // the server's limit
let numListed = 8;

function showResult(id) {
  const view = new AnswerView(id);
  byId("job-title").textContent = id;
  byId("job-answer").replaceChildren(view.node);
  byId("job-dialog").onclose = () => view.abandon();
  byId("job-dialog").showModal();
  view.follow();
}

async function cancel(id) {
  byId("jobs-error").textContent = await cancelJob(id);
}

function describe({ status, progress, error, ended_at }) {
  if (error) return error.message;
  if (!ended_at) return stage(status, progress);
  return `${plural(progress.prompt_tokens, "token")} in, ${count(progress.generated_tokens)} out`;
}

function jobRow({ id, created_at, custom_id, metadata }) {
  const subject = [custom_id, metadata.question].filter(Boolean).join(": ");
  const status = html("span");
  const bar = html("progress", { "aria-label": "Prompt read" });
  const detail = html("span");
  const result = smallButton("Result", () => showResult(id));
  const stop = smallButton("Cancel", () => cancel(id));
  const when = new Date(created_at * 1000)
    .toLocaleString(undefined, { dateStyle: "short", timeStyle: "short" });
  return {
    node: html("li", { "aria-label": id },
      html("div", { class: "row" }, status, html("code", {}, id), stop, result),
      html("p", { class: "subject", title: subject, dir: "auto" }, subject),
      html("p", { class: "subject note", title: metadata.files ?? "" }, metadata.files ?? ""), bar,
      html("p", { class: "row spread note" }, detail, html("span", {}, when))),
    update(job) {
      status.className = `status ${job.status}`;
      setText(status, job.status);
      setText(detail, describe(job));
      bar.value = job.progress.prefilled_tokens / job.progress.prompt_tokens;
      if (job.ended_at && document.activeElement === stop) result.focus();
      bar.hidden = stop.hidden = Boolean(job.ended_at);
    },
  };
}

const showJobs = keyedList(byId("jobs"), (job) => job.id, jobRow);

byId("more-jobs").addEventListener("click", () => {
  numListed = Math.min(4 * numListed, MAX_LISTED);
});

export async function refreshJobs() {
  const { data, has_more } = await get(`v1/jobs?limit=${numListed}`);
  showJobs(data);
  byId("no-jobs").hidden = data.length > 0;
  byId("more-jobs").hidden = !has_more || numListed === MAX_LISTED;
}
