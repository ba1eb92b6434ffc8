// The ranks, with their pages by tier.

import { byId, html, keyedList, setText } from "./dom.js";
import { bytes, count } from "./format.js";
import { get } from "./server.js";

const TIERS = ["device", "host", "disk"];

function rankRow({ rank }) {
  const place = html("span", { class: "note" });
  const tiers = TIERS.map((name) => ({
    name,
    bar: html("progress", { "aria-label": `Share of the ${name} tier in use` }),
    label: html("span"),
  }));
  return {
    node: html("li", {},
      html("p", { class: "row" }, html("strong", {}, `Rank ${rank}`), place),
      html("div", { class: "tiers note" },
        ...tiers.map(({ name, bar, label }) => html("div", {}, name, bar, label)))),
    update(entry) {
      const group = entry.isInGroup ? `group ${entry.group}, ` : "";
      setText(place, `${group}${entry.device} on ${entry.host}, decoding ${entry.decoding}`);
      for (const { name, bar, label } of tiers) {
        const { pages, capacity } = entry.tiers[name];
        bar.value = capacity > 0 ? pages / capacity : 0;
        setText(label, capacity > 0 ? `${count(pages)} of ${count(capacity)}` : "not used");
      }
    },
  };
}

const showRanks = keyedList(byId("ranks"), (entry) => entry.rank, rankRow);

export async function refreshRanks() {
  const { ranks, sequences, page_tokens, page_bytes, tensor_parallel } = await get("v1/cluster");
  showRanks(ranks.map((entry) => ({ ...entry, isInGroup: tensor_parallel > 1 })));
  setText(byId("sequences"), `${sequences.running} running, ${sequences.waiting} waiting; ` +
    (tensor_parallel > 1 ? `weights split in groups of ${tensor_parallel}; ` : "") +
    `pages of ${page_tokens} tokens, ${bytes(page_bytes)}`);
}
