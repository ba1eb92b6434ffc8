// The documents that questions are about. The server turns their bytes into text.

import { byId, html, smallButton } from "./dom.js";
import { plural } from "./format.js";
import { load, save } from "./saved.js";
import { post } from "./server.js";

// In the order given: {id, name}, and once it is read, what /extract gives. A failure sets `problem`.
const entries = [];
let reading = load("documents").then((saved) => saved.forEach((entry) => list(entry)()));

const saveEntries = () => save("documents", entries);

// All the documents, once each has been tried.
export async function documents() {
  await reading;
  return [...entries];
}

export function clearDocuments() {
  entries.length = 0;
  byId("documents").replaceChildren();
  saveEntries();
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

// Adds a row, and gives a function that shows what came of reading the file.
function list(entry) {
  const note = html("span", { class: "note" }, "reading");
  const problem = html("p", { class: "error" });
  const remove = smallButton("Remove", () => {
    entries.splice(entries.indexOf(entry), 1);
    saveEntries();
    row.remove();
    byId("choose").focus();
  });
  remove.setAttribute("aria-label", `Remove ${entry.name}`);
  const row = html("li", {}, html("div", {}, html("bdi", {}, entry.name), note, problem), remove);
  entries.push(entry);
  byId("documents").append(row);
  return () => {
    if (entry.prompt === undefined) {
      note.textContent = "not read";
      problem.textContent = entry.problem ?? "The page closed while reading this: add it again.";
      return;
    }
    const kind = entry.format === "text" ? entry.encoding : entry.format.toUpperCase();
    note.textContent = `${plural(entry.count, "token")}, ${kind}`;
    problem.textContent = entry.warnings.join(". ");
  };
}

function add(file) {
  const entry = { id: Math.random(), name: file.name };
  const encoding = byId("encoding").value.trim();
  const show = list(entry);
  reading = reading.then(async () => {
    saveEntries();
    try {
      Object.assign(entry, await extract(file, encoding));
    } catch (error) {
      entry.problem = error.message;
    }
    saveEntries();
    show();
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
