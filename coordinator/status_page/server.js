// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

import { authorization, replaceKey } from "./key.js";

const SILENCE_MS = 15_000; // a live server answers a poll, or sends an event, far sooner
const RETRY_MS = 1000;

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class ServerError extends Error {
  constructor(message, status = 0, code = null) {
    super(message);
    this.status = status; // 0 if nothing answered
    this.code = code;
  }

  get mayPass() {
    return this.status === 0 || this.status === 429 || [502, 503, 504].includes(this.status);
  }
}

function throwLost() {
  throw new ServerError(
    "The server does not answer. Check that it is running, and look at its log.");
}

async function refusal(response) {
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ??
    `the reply was HTTP ${response.status}, not from sfi: check the proxy in front of it`;
  return new ServerError(`The server says: ${message}`, response.status, error?.code);
}

// `prepare` gives fetch's options for each try, since typing a key may outlast any deadline.
async function request(path, prepare) {
  for (;;) {
    const options = prepare();
    const headers = { ...options.headers, Authorization: authorization() };
    const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(throwLost);
    if (response.ok) return response;
    if (response.status !== 401) throw await refusal(response);
    await replaceKey(headers.Authorization);
  }
}

export async function getText(path) {
  const response = await request(path, () => ({ signal: AbortSignal.timeout(SILENCE_MS) }));
  return response.text().catch(throwLost);
}

export const get = async (path) => JSON.parse(await getText(path));

// A file goes as its bytes, and anything else as JSON.
export async function post(path, content = {}) {
  const body = content instanceof Blob ? content : JSON.stringify(content);
  const response = await request(path, () => ({ method: "POST", body }));
  return response.json().catch(throwLost);
}

const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;

// Resolves to why it could not, or to "".
export const cancelJob = (id) =>
  post(`${jobPath(id)}/cancel`).then(() => "", (error) => error.message);

async function* serverSentEvents(path, lastId) {
  let connection;
  let timer;
  const expectMore = () => {
    clearTimeout(timer);
    timer = setTimeout(() => connection.abort(), SILENCE_MS);
  };
  try {
    const response = await request(path, () => {
      connection = new AbortController();
      expectMore();
      return { headers: lastId ? { "Last-Event-ID": lastId } : {}, signal: connection.signal };
    });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let pending = ""; ; expectMore()) {
      const { value, done } = await reader.read().catch(throwLost);
      if (done) return;
      const blocks = (pending + value).split("\n\n");
      pending = blocks.pop();
      for (const block of blocks) {
        yield Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s, 2)));
      }
    }
  } finally {
    clearTimeout(timer);
    connection.abort();
  }
}

// Yields [name, data] for a job's events until `done`. Where the stream breaks, it yields
// ["lost"], and resumes when the server is back.
export async function* jobEvents(id) {
  for (let lastId = ""; ; await sleep(RETRY_MS)) {
    try {
      for await (const event of serverSentEvents(`${jobPath(id)}/events`, lastId)) {
        if (event.event === "error") break; // the next try finds out whether it lasts
        lastId = event.id ?? lastId;
        yield [event.event, JSON.parse(event.data)];
        if (event.event === "done") return;
      }
    } catch (error) {
      if (!error.mayPass) throw error;
    }
    yield ["lost"];
  }
}
