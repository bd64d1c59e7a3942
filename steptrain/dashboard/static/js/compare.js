// Several runs side by side: their curves overlaid, and the keys in which their specs differ.

import { getIfAny, isRunId, runPath } from "./api.js";
import { loadCharts, seriesStyle, swatch } from "./chart.js";
import { ChartGrid, Curves, curveParts, curveTitle } from "./curves.js";
import { h, patch } from "./dom.js";
import {
  ABSENT,
  count,
  duration,
  flattened,
  mainScores,
  measured,
  metricValue,
  setting,
  shownSpec,
  shownStatus,
} from "./format.js";
import { adjust, listParam, param, runLink } from "./place.js";
import { changeDetector, isLive } from "./poller.js";
import { badge, breadcrumb, nothing, pagedTable, paramTick } from "./widgets.js";

const MOST_COMPARED = 24; // as many as colours and dashes tell apart
// While others train, a run that does not is read again this often, since it may be extended or replaced elsewhere.
const AT_REST_MS = 15_000;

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

  /** One run's failure to load hides no other. Trouble with the host or the key is the whole page's. */
  async function load(id) {
    const entry = known.get(id) ?? { curves: new Curves() };
    try {
      const run = isRunId(id) ? await getIfAny(runPath(id)) : null;
      if (run) await entry.curves.update(run);
      known.set(id, { curves: entry.curves, run, at: Date.now() });
    } catch (error) {
      if (!(error.status > 401)) throw error;
      known.set(id, { curves: entry.curves, error });
    }
  }

  async function refresh(asked) {
    document.title = "Compare · steptrain";
    const all = listParam("runs");
    const ids = all.slice(0, MOST_COMPARED);
    for (const id of known.keys()) if (!ids.includes(id)) known.delete(id);
    // When nothing is moving there is no polling, so this call means that the user has returned.
    const hasReturned = asked && ![...known.values()].some(isMoving);
    const isStale = (entry) => !entry || hasReturned || isMoving(entry) || Date.now() - entry.at > AT_REST_MS;
    await Promise.all([ids.length && loadCharts(), ...ids.filter((id) => isStale(known.get(id))).map(load)]);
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
    return { live: entries.some(isMoving), changed };
  }

  const crumbs = breadcrumb([], h("span", "Compare"));
  const heading = h("div.heading", h("h1", "Compare"), h("form.buttons", { onsubmit: add }, input, h("button", "Add")));
  return { element: h("div", crumbs, heading, h("div.stack", summary, tools, grid.element, differences)), refresh };
}

const isMoving = ({ run, error }) => isLive(run?.status) || error?.status === 429 || error?.status >= 500;

function overlaid(entries) {
  const names = new Set(entries.flatMap(({ curves }) => curves.names));
  if (names.has("epoch_loss")) names.add("loss");
  // An epoch's mean adds nothing to the finer curve. It stands in for that in a run that is too short for a line.
  for (const name of names) names.delete(`epoch_${name}`);
  const pointsOf = (curves, name) =>
    curves.points(name).length > 1 || !curves.points(`epoch_${name}`).length
      ? curves.points(name)
      : curves.points(`epoch_${name}`);
  const place = (name) => ["validation", "lr", "logged", "epoch_logged"].indexOf(curveParts(name)[0]);
  return [...names]
    .sort((a, b) => place(a) - place(b))
    .map((name) => ({
      name,
      title: curveTitle(name),
      series: entries.map(({ id, curves, style }) => ({ label: id, points: pointsOf(curves, name), ...style })),
    }));
}

const SCORE_MODES = { accuracy: "max", loss: "min", f1: "max" };

/** The evaluation's accuracy, else its loss, else its first metric, as {metric, value, mode}. */
function finalScore({ result }) {
  const [split, [first]] = mainScores(result);
  return first && { metric: `${split} ${first[0]}`, value: first[1], mode: SCORE_MODES[first[0]] };
}

/** The metric that most of the runs have, and each run's value of it, signed so that lower is better. */
function commonRanking(entries, scoreOf) {
  const scores = entries.map(({ id, run }) => ({ id, ...(run && scoreOf(run)) })).filter(({ mode }) => mode);
  const groups = [...Map.groupBy(scores, ({ metric, mode }) => `${metric} ${mode}`).values()];
  const [shared = []] = groups.sort((a, b) => b.length - a.length);
  const costs = new Map(shared.map(({ id, value, mode }) => [id, mode === "max" ? -value : value]));
  return { metric: shared[0]?.metric, costs, scoreOf };
}

function summaryTable(entries) {
  const rankings = [commonRanking(entries, finalScore), commonRanking(entries, (run) => run.monitored)];
  // Of a search's trials only the winner has a test result, so ranking them by result would leave it out.
  const coversAll = entries.every(({ id, run }) => !run?.result || rankings[0].costs.has(id));
  const preferred = coversAll ? rankings : rankings.toSorted((a, b) => b.costs.size - a.costs.size);
  const deciding = preferred.find(({ costs }) => costs.size > 1);
  const isBest = (id) => deciding?.costs.get(id) === Math.min(...(deciding?.costs.values() ?? []));
  const runCell = ({ id, run, error, style }) =>
    run
      ? [
          swatch(style),
          h("a.id", { href: runLink(id) }, id),
          isBest(id) && h("span.tag.kind", `best ${deciding.metric}`),
          h("div.muted", run.name),
        ]
      : h("span.muted", error ? `Run ${id} cannot be read: ${error.message}` : `There is no run ${id}.`);
  const column = (name, label, style, by, cell) => ({
    name,
    label,
    style,
    by: ({ run }) => run && by(run),
    cell: ({ run }) => run && cell(run),
  });
  const numeric = (name, label, by, format) => column(name, label, "number", by, (run) => format(by(run)));
  // Best first, and the runs that have another metric last.
  const scored = (name, label, { costs, scoreOf }) =>
    column(
      name,
      label,
      "number",
      (run) => costs.get(run.id),
      (run) => scoreCell(scoreOf(run)),
    );
  const removeButton = ({ id }) => {
    const onclick = () =>
      adjust({
        runs: listParam("runs")
          .filter((other) => other !== id)
          .join(","),
      });
    return h("button.quiet", { onclick, "aria-label": `Remove ${id}` }, "Remove");
  };
  const columns = [
    { name: "run", label: "Run", style: "lead", by: ({ id }) => id, cell: runCell },
    column("status", "Status", null, shownStatus, (run) => badge(shownStatus(run))),
    scored("result", "Result", rankings[0]),
    entries.some(({ run }) => run?.monitored) && scored("monitored", "Monitored", rankings[1]),
    numeric("loss", "Training loss", (run) => run.result?.final_loss ?? run.progress.loss, measured),
    numeric("batches", "Batches", (run) => run.progress.batches_done, count),
    numeric("compute", "Compute", (run) => run.progress.compute_seconds, duration),
    { label: "", style: "actions", cell: removeButton },
  ];
  return pagedTable({ columns: columns.filter(Boolean), rows: entries, keyOf: ({ id }) => id, stacks: true });
}

function scoreCell(score) {
  return score ? [metricValue(score.metric, score.value), h("div.muted", score.metric)] : ABSENT;
}

/** By dotted key. A search's results are its winner's, which did not train with the spec's value of a varied key. */
const settingsOf = ({ spec, varied }) => flattened({ ...Object.fromEntries(flattened(shownSpec(spec))), ...varied });

function specDifferences(entries) {
  const specs = entries.map(({ run }) => settingsOf(run));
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
      h("th.lead", { scope: "row" }, h("code", key)),
      specs.map((spec, index) => h("td.text", { "data-label": entries[index].id }, setting(spec.get(key)))),
    );
  return h(
    "section.card",
    { "aria-label": "Spec differences" },
    h("header", h("h2", "Spec differences"), paramTick("keys", "Show all keys", "all")),
    listed.length
      ? h("div.scroll", h("table.stacks", h("thead", header), h("tbody", listed.map(line))))
      : nothing(entries.length > 1 ? "The specs are the same." : "Add another run to see differences."),
  );
}
