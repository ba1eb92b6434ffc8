// Live rates, from the counters in /metrics.

import { byId, html, setText, svg } from "./dom.js";
import { bytes, decimal } from "./format.js";
import { getText } from "./server.js";

const SHOWN_SECONDS = 120;
const LONGEST_GAP_SECONDS = 30; // between two readings that give a rate

// A series sums the counters whose lines start as given.
const CHARTS = [
  { title: "Answer tokens", format: decimal, series: { "": "sfi_steps_total" } },
  { title: "Prompt tokens", format: decimal, series: { "": "sfi_prefilled_tokens_total" } },
  {
    title: "Link traffic",
    format: bytes,
    series: {
      ring: 'sfi_link_bytes_total{link="ring"}',
      gather: 'sfi_link_bytes_total{link="gather"}',
      group: 'sfi_link_bytes_total{link="group"}',
    },
  },
];

function total(metrics, prefix) {
  return metrics.split("\n")
    .filter((line) => line.startsWith(prefix))
    .reduce((sum, line) => sum + Number(line.split(" ").at(-1)), 0);
}

class Series {
  #last = null;
  points = []; // [seconds, rate]

  constructor(name, prefix, index) {
    this.name = name;
    this.prefix = prefix;
    this.line = svg("polyline", { class: `series-${index}` });
    this.label = html("strong", { class: `series-${index}` });
  }

  add(now, metrics) {
    const value = total(metrics, this.prefix);
    if (this.#last && now - this.#last.at < LONGEST_GAP_SECONDS) {
      // A server that restarted counts from zero again.
      this.points.push([now, Math.max(value - this.#last.value, 0) / (now - this.#last.at)]);
    } else {
      this.points = [];
    }
    this.points = this.points.filter(([at]) => now - at <= SHOWN_SECONDS);
    this.#last = { at: now, value };
  }
}

// Gives the function that takes each reading.
function addChart({ title, format, series }) {
  const all = Object.entries(series).map(([name, prefix], i) => new Series(name, prefix, i));
  const peak = html("span", { class: "note" });
  const frame = { viewBox: `0 -0.05 ${SHOWN_SECONDS} 1.1`, preserveAspectRatio: "none" };
  byId("charts").append(html("figure", {},
    html("figcaption", { class: "row" },
      html("span", {}, title), ...all.map((each) => each.label), peak),
    svg("svg", { class: "chart", "aria-hidden": true, ...frame },
      ...all.map((each) => each.line))));
  return (now, metrics) => {
    for (const each of all) each.add(now, metrics);
    const most = Math.max(0, ...all.flatMap((each) => each.points.map(([, rate]) => rate)));
    setText(peak, `peak ${format(most)}/s`);
    for (const { name, points, line, label } of all) {
      setText(label, `${name} ${format(points.at(-1)?.[1] ?? 0)}/s`);
      const places = points.map(([at, rate]) => [SHOWN_SECONDS + at - now, 1 - rate / (most || 1)]);
      line.setAttribute("points", places.join(" "));
    }
  };
}

const charts = CHARTS.map(addChart);

export async function refreshCharts() {
  const metrics = await getText("metrics");
  for (const draw of charts) draw(performance.now() / 1000, metrics);
}
