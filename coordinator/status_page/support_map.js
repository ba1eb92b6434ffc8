// For each sentence of an answer, a strip as wide as the prompt that shows where its support lay.

import { html, svg } from "./dom.js";
import { count } from "./format.js";
import { post } from "./server.js";

// Gives {text, shares} for each sentence that had a selection. A sentence that spans slow steps
// mixes their histograms, by how much of its text each was in force for.
function sentences(pieces, support) {
  const answer = pieces.map((piece) => piece.text).join("");
  const segments = new Intl.Segmenter(undefined, { granularity: "sentence" }).segment(answer);
  const found = [];
  let piece = -1;
  let pieceEnd = 0;
  let selection = -1;
  for (const { segment, index } of segments) {
    const shares = new Array(support.edges.length - 1).fill(0);
    for (let at = index; at < index + segment.length; ) {
      if (at === pieceEnd) pieceEnd += pieces[++piece].text.length;
      while (support.selections[selection + 1]?.at <= pieces[piece].slowAt) ++selection;
      const length = Math.min(pieceEnd, index + segment.length) - at;
      const isKnown = !support.truncated || pieces[piece].slowAt <= support.selections.at(-1).at;
      support.selections[isKnown ? selection : -1]?.shares.forEach((share, bin) => {
        shares[bin] += (share * length) / segment.length;
      });
      at += length;
    }
    const text = segment.trim();
    const numbersAnItem = /^\d+\. $/.test(segment) && index + segment.length < answer.length;
    if (text && !numbersAnItem && shares.some(Boolean)) found.push({ text, shares });
  }
  return found;
}

// Leaves out the few tokens that a chat template puts first.
function axis(documents, numTokens) {
  return html("div", { class: "axis note" }, ...documents.map((entry) => {
    const label = html("bdi", { title: entry.name }, entry.name);
    label.style.width = `${(100 * entry.count) / numTokens}%`;
    return label;
  }));
}

// Gives a function from a range of positions to their text.
function promptReader(prompt) {
  let tokens = null;
  return async (first, end) => {
    tokens ??= (await post("tokenize", prompt)).tokens;
    return (await post("detokenize", { tokens: tokens.slice(first, end) })).prompt;
  };
}

function strip({ text, shares }, onPick) {
  const most = Math.max(...shares);
  const bars = shares.map((share, bin) => `M${bin} 1h1v${-(share / most).toFixed(3)}h-1z`);
  const cursor = svg("rect", { class: "cursor", width: 0, height: 1 });
  let picked = shares.indexOf(most);
  const pick = (bin) => {
    picked = Math.max(0, Math.min(bin, shares.length - 1));
    cursor.setAttribute("x", picked);
    node.setAttribute("aria-valuenow", picked);
    onPick(node, cursor, picked);
  };
  const node = svg("svg", {
    class: "strip",
    viewBox: `0 0 ${shares.length} 1`,
    preserveAspectRatio: "none",
    tabindex: 0,
    role: "slider",
    "aria-label": `Place in the prompt, for: ${text}`,
    "aria-valuemin": 0,
    "aria-valuemax": shares.length - 1,
    "aria-valuenow": picked,
    // On `click` the focus would come first, and move the strip from under the pointer.
    mousedown: (event) => {
      const { left, width } = node.getBoundingClientRect();
      picked = Math.floor(((event.clientX - left) / width) * shares.length);
      if (document.activeElement === node) pick(picked);
    },
    keydown: (event) => {
      const bins = { ArrowLeft: picked - 1, ArrowRight: picked + 1, Home: 0, End: Infinity };
      if (!(event.key in bins)) return;
      event.preventDefault();
      pick(bins[event.key]);
    },
    focus: () => pick(picked),
  }, svg("path", { class: "share", d: bars.join("") }), cursor);
  return node;
}

// `pieces` and `source` are AnswerView's.
export function supportMap({ sfi, usage }, pieces, source) {
  const rows = sentences(pieces, sfi.support);
  if (sfi.support.selections.length === 0) {
    return html("p", { class: "note" },
      "No map of the support: the model read the whole prompt. For a map, use sfi or exact mode " +
      "with a budget well below the prompt's length.");
  }
  if (rows.length === 0) return "";

  const read = source && promptReader(source.prompt);
  const place = html("p", { class: "note" });
  const words = html("p", { class: "text" });
  const passage = html("div", { class: "passage", "aria-live": "polite" }, place, words);
  let shownCursor = null;
  let numPicks = 0;
  const show = async (shares, node, cursor, bin) => {
    shownCursor?.setAttribute("width", 0);
    shownCursor = cursor;
    cursor.setAttribute("width", 1);
    const [first, end] = sfi.support.edges.slice(bin, bin + 2);
    const percent = (100 * shares[bin]).toFixed(1);
    place.textContent = `Tokens ${count(first)} to ${count(end - 1)}: ${percent}% of the heads' votes`;
    node.setAttribute("aria-valuetext", place.textContent);
    node.after(passage);
    const own = ++numPicks;
    const text = read ? await read(first, end).catch((error) => error.message) : "";
    if (own === numPicks) words.textContent = text.trim();
  };

  return html("div", { class: "support-map" },
    html("h3", {}, "Where the support lay"),
    html("p", { class: "note" },
      "Click a strip to read that place. The prompt's end is always read, so it is not drawn."),
    axis(source?.documents ?? [], usage.prompt_tokens),
    ...rows.flatMap((row) => [
      html("p", { class: "sentence", dir: "auto", title: row.text }, row.text),
      strip(row, (...picked) => show(row.shares, ...picked)),
    ]));
}
