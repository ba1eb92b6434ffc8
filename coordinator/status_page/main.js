// Starts the page's parts, and polls the server for them.

import { refreshCharts } from "./charts.js";
import { acceptQuestions } from "./conversation.js";
import { acceptDocuments } from "./documents.js";
import { byId, setText } from "./dom.js";
import { count } from "./format.js";
import { refreshJobs } from "./jobs.js";
import { refreshRanks } from "./ranks.js";
import { get, sleep } from "./server.js";

const POLL_MS = 1000;

async function refreshModel() {
  const [model] = (await get("v1/models")).data;
  setText(byId("model"), `${model.id}, up to ${count(model.max_model_len)} tokens`);
}

function showConnection(error) {
  setText(byId("connection"), error ? "Not connected" : "Connected");
  byId("connection").classList.toggle("good", !error);
  setText(byId("outage"), error ? `${error.message} This page keeps trying.` : "");
  document.querySelector("main").classList.toggle("stale", Boolean(error));
}

acceptDocuments();
acceptQuestions();
for (; ; await sleep(POLL_MS)) {
  if (document.hidden) continue;
  try {
    await refreshModel(); // alone, so that a missing key is refused only once
    await Promise.all([refreshCharts(), refreshRanks(), refreshJobs()]);
    showConnection(null);
  } catch (error) {
    showConnection(error);
  }
}
