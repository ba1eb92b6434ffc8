// What the page keeps across a reload. It is in IndexedDB, since documents can be many megabytes.

import { byId } from "./dom.js";

const STORE = "page";

const finished = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

// Servers behind one proxy share an origin, and differ in their path.
const opened = (async () => {
  const request = indexedDB.open(`sfi ${location.pathname}`);
  request.onupgradeneeded = () => request.result.createObjectStore(STORE);
  return finished(request);
})();

function warn(error) {
  byId("save-error").textContent =
    `The browser cannot save this conversation, so a reload will lose it: ${error.message}`;
}

// Resolves to the list that was saved under `key`, or to an empty one.
export async function load(key) {
  try {
    return (await finished((await opened).transaction(STORE).objectStore(STORE).get(key))) ?? [];
  } catch (error) {
    warn(error);
    return [];
  }
}

export async function save(key, list) {
  try {
    const transaction = (await opened).transaction(STORE, "readwrite");
    transaction.onabort = () => warn(transaction.error);
    transaction.objectStore(STORE).put(list, key);
    transaction.commit();
  } catch (error) {
    warn(error);
  }
}
