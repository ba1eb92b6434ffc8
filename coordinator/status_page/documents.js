// The documents that questions are about. The server turns their bytes into text.

import { byId, html, smallButton } from "./dom.js";
import { plural } from "./format.js";
import { post } from "./server.js";

const entries = []; // {name, prompt, count} in the order given; the last two once it is read
let reading = Promise.resolve();

// Those that could be read, once all have been tried.
export async function documents() {
  await reading;
  return entries.filter((entry) => entry.prompt !== undefined);
}

async function extract(file, encoding) {
  // A browser gives a folder as a file, and sending that looks like a lost server.
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error("This is a folder, or cannot be read. Drop the files themselves, or give " +
      "the folder to `sfi submit --file`.");
  });
  const query = new URLSearchParams({ name: file.name });
  if (encoding) query.set("encoding", encoding);
  return post(`extract?${query}`, file);
}

function add(file) {
  const entry = { name: file.name };
  const encoding = byId("encoding").value.trim();
  const note = html("span", { class: "note" }, "reading");
  const problem = html("p", { class: "error" });
  const remove = smallButton("Remove", () => {
    entries.splice(entries.indexOf(entry), 1);
    row.remove();
    byId("choose").focus();
  });
  remove.setAttribute("aria-label", `Remove ${file.name}`);
  const row = html("li", {}, html("div", {}, html("bdi", {}, file.name), note, problem), remove);
  entries.push(entry);
  byId("documents").append(row);
  reading = reading.then(async () => {
    try {
      Object.assign(entry, await extract(file, encoding));
      note.textContent = `${plural(entry.count, "token")}, ${entry.encoding}`;
    } catch (error) {
      note.textContent = "left out";
      problem.textContent = error.message;
    }
  });
}

export function acceptDocuments() {
  const picker = byId("files");
  byId("choose").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    [...picker.files].forEach(add);
    picker.value = ""; // or choosing the same file again would be no change
  });

  // Anywhere on the page: a file that missed the zone would replace the page.
  for (const name of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(name, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      byId("drop-zone").classList.toggle("over", name === "dragover");
      if (name === "drop") [...event.dataTransfer.files].forEach(add);
    });
  }
}
