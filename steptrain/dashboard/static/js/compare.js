// Several runs side by side: their curves overlaid, and the keys in which their specs differ.

import { getIfAny, runPath } from "./api.js";
import { loadCharts, seriesStyle, swatch } from "./chart.js";
import { ChartGrid, curveParts, Curves, curveTitle } from "./curves.js";
import { h, patch } from "./dom.js";
import { ABSENT, count, decimal, duration, flattened, mainScores, metricValue, setting, shownSpec } from "./format.js";
import { adjust, listParam, param, runLink } from "./place.js";
import { changeDetector, isLive } from "./poller.js";
import { badge, nothing, paramTick } from "./widgets.js";

const MOST_COMPARED = 24; // as many as colours and dashes tell apart

export function comparePage() {
  const [summary, tools, grid, differences] = [h("div.stack"), h("div.tools"), new ChartGrid(), h("div")];
  const known = new Map();
  const runsChanged = changeDetector();
  const input = h("input", {
    placeholder: "A run's id",
    "aria-label": "Id of a run to add",
    required: true,
    spellcheck: "false",
  });
  const add = (event) => {
    event.preventDefault();
    adjust({ runs: [...listParam("runs"), input.value.trim()].join(",") });
    input.value = "";
  };

  async function load(id) {
    const entry = known.get(id) ?? { curves: new Curves(), settled: false };
    known.set(id, entry);
    if (entry.settled) return;
    entry.run = /^[A-Za-z0-9][\w-]{0,99}$/.test(id) ? await getIfAny(runPath(id)) : null;
    if (entry.run) await entry.curves.update(entry.run);
    entry.settled = !isLive(entry.run?.status);
  }

  async function refresh(asked) {
    document.title = "Compare · steptrain";
    const all = listParam("runs");
    const ids = all.slice(0, MOST_COMPARED);
    // When nothing is live there is no polling, so this call means that the user has returned.
    if (asked && ids.every((id) => known.get(id)?.settled)) known.forEach((entry) => (entry.settled = false));
    await Promise.all([ids.length && loadCharts(), ...ids.map(load)]);
    const entries = ids.map((id, index) => ({ id, ...known.get(id), style: seriesStyle(index) }));
    const found = entries.filter(({ run }) => run);
    patch(
      summary,
      all.length > ids.length &&
        h("p.notice", `Only the first ${MOST_COMPARED} of these ${count(all.length)} runs are shown.`),
      h(
        "div.card.flush",
        ids.length
          ? summaryTable(entries)
          : nothing("Select runs in the list or on a leaderboard, or add one by its id."),
      ),
    );
    const charts = overlaid(found);
    patch(tools, charts.length > 0 && paramTick("scale", "Log scale for loss", "log"));
    grid.show(charts, found.length > 4 ? { legend: [] } : { named: true });
    patch(differences, found.length > 0 && specDifferences(found));
    const changed = runsChanged(found.map(({ run }) => [run.status, run.progress.batches_done]));
    return { live: found.some(({ run }) => isLive(run.status)), changed };
  }

  const crumbs = h(
    "nav.crumbs",
    { "aria-label": "Breadcrumb" },
    h("a", { href: "#/" }, "Runs"),
    h("span", "/"),
    h("span", "Compare"),
  );
  const heading = h("div.heading", h("h1", "Compare"), h("form.buttons", { onsubmit: add }, input, h("button", "Add")));
  return { element: h("div", crumbs, heading, h("div.stack", summary, tools, grid.element, differences)), refresh };
}

function overlaid(entries) {
  const names = new Set(entries.flatMap(({ curves }) => curves.names));
  // An epoch's mean adds nothing to the finer curve, but a very short run has only that.
  for (const name of [...names].filter((each) => each.startsWith("epoch_"))) {
    const finer = name.replace("epoch_", "");
    if (entries.every(({ curves }) => curves.points(finer).length || !curves.points(name).length)) names.delete(name);
  }
  const place = (name) => ["validation", "lr", "logged", "epoch_logged"].indexOf(curveParts(name)[0]);
  return [...names]
    .sort((a, b) => place(a) - place(b))
    .map((name) => ({
      name,
      title: curveTitle(name),
      series: entries.map(({ id, curves, style }) => ({ label: id, points: curves.points(name), ...style })),
    }));
}

/** The evaluation's accuracy, else its loss, else its first metric. */
function finalScore({ result }) {
  const [split, [first]] = mainScores(result);
  return first ? [metricValue(...first), " ", h("span.muted", `${split} ${first[0]}`)] : ABSENT;
}

function summaryTable(entries) {
  const line = ({ id, run, style }) => {
    const remove = () =>
      adjust({
        runs: listParam("runs")
          .filter((other) => other !== id)
          .join(","),
      });
    const cells = run && [
      h("td", swatch(style), h("a.id", { href: runLink(id) }, id)),
      h("td.text", run.name),
      h("td", badge(run.status)),
      h("td.number", finalScore(run)),
      h("td.number", decimal(run.result?.final_loss ?? run.progress.loss)),
      h("td.number", count(run.progress.batches_done)),
      h("td.number", duration(run.progress.compute_seconds)),
    ];
    return h(
      "tr",
      { key: id },
      cells ?? h("td.muted", { colspan: 7 }, `There is no run ${id}.`),
      h("td.actions", h("button.quiet", { onclick: remove, "aria-label": `Remove ${id}` }, "Remove")),
    );
  };
  const header = h(
    "tr",
    ["Run", "Name", "Status"].map((words) => h("th", words)),
    ["Result", "Training loss", "Batches", "Compute"].map((words) => h("th.number", words)),
    h("th", { "aria-label": "Actions" }),
  );
  return h("div.scroll", h("table", h("thead", header), h("tbody", entries.map(line))));
}

function specDifferences(entries) {
  const specs = entries.map(({ run }) => flattened(shownSpec(run.spec)));
  const keys = [...new Set(specs.flatMap((spec) => [...spec.keys()]))].sort();
  const differs = (key) => new Set(specs.map((spec) => JSON.stringify(spec.get(key)))).size > 1;
  const listed = param("keys") === "all" ? keys : keys.filter(differs);
  const header = h(
    "tr",
    h("th", "Key"),
    entries.map(({ id, style }) => h("th", swatch(style), id)),
  );
  const line = (key) =>
    h(
      "tr",
      { key, class: !differs(key) && "muted" },
      h("th", { scope: "row" }, h("code", key)),
      specs.map((spec) => h("td.text", setting(spec.get(key)))),
    );
  return h(
    "section.card",
    { "aria-label": "Spec differences" },
    h("header", h("h2", "Spec differences"), paramTick("keys", "Show all keys", "all")),
    listed.length
      ? h("div.scroll", h("table", h("thead", header), h("tbody", listed.map(line))))
      : nothing(entries.length > 1 ? "The specs are the same." : "Add another run to see differences."),
  );
}
