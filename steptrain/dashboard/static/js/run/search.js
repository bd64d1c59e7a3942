// A search's first tab: all trials' curves, parallel coordinates, and the leaderboard.

import { get, runPath } from "../api.js";
import { LineChart, loadCharts, resolvedColour } from "../chart.js";
import { h, patch } from "../dom.js";
import { ABSENT, capitalized, count, metricValue, plainText, plural } from "../format.js";
import { listParam, param, runLink } from "../place.js";
import { changeDetector } from "../poller.js";
import {
  badge,
  card,
  inOrder,
  nothing,
  pagedTable,
  paramSelect,
  paramTick,
  pickBar,
  pickTick,
  working,
} from "../widgets.js";
import { downloadMetrics } from "./downloads.js";
import { hyperparameterText, parallelCoordinates } from "./parallel.js";

const TRIALS_A_CALL = 200;
const MOST_SETTINGS = 25;
const TRIAL_STYLES = {
  best: { label: "best", colour: "--series-2", width: 2.5, end: "dot" },
  going: { label: "not stopped", colour: "--series-1", width: 1.5, end: "dot" },
  stopped: { label: "× stopped or failed", colour: "--faded", width: 1, end: "stop" },
};
const TOPS = [
  ["", "All trials"],
  ["10", "Best 10"],
  ["50", "Best 50"],
  ["200", "Best 200"],
];

export function trialsTab() {
  const [tools, curveBox, parallel, board] = [h("div.tools"), h("div"), h("div.scroll"), h("div.stack")];
  const curves = new Map();
  const plotsChanged = changeDetector();
  let metric, mode, chart, drawn;

  /** Fetch only the trials that have made progress. */
  async function fetchCurves(run, trials) {
    const standing = ({ status, batches }) => `${status} ${batches}`;
    const stale = trials.filter((trial) => trial.batches > 0 && curves.get(trial.number)?.standing !== standing(trial));
    const calls = [];
    for (let start = 0; start < stale.length; start += TRIALS_A_CALL)
      calls.push(stale.slice(start, start + TRIALS_A_CALL));
    await Promise.all(
      calls.map(async (some) => {
        const answer = await get(runPath(run.id, "trial-curves"), {
          trials: some.map((trial) => trial.number).join(","),
          points: 50,
        });
        ({ metric, mode } = answer);
        for (const trial of some)
          curves.set(trial.number, { standing: standing(trial), points: answer.curves[trial.number] ?? [] });
      }),
    );
  }

  function draw(run) {
    drawn = run;
    const ranked = leaderboardOrder(run, mode);
    const names = varyingNames(run);
    const shown = ranked.slice(0, Number(param("top")) || ranked.length);
    patch(
      tools,
      paramSelect("top", "Trials to draw", TOPS),
      paramTick("scale", "Log scale", "log"),
      h("span.muted", searchWords(run, metric, mode)),
      h("button", { onclick: working(() => downloadMetrics(run.id)) }, "Download CSV"),
    );
    patch(
      board,
      repeatsCard(run),
      card(
        "Leaderboard",
        ranked.length ? leaderboard(ranked, names, run.spec.search.metric, highlight) : nothing("No trial has begun."),
      ),
      pickBar(listParam("pick")),
    );
    if (!plotsChanged([shown, param("scale"), parallel.clientWidth, metric, resolvedColour("--grid")])) return;

    if (metric && !chart) {
      chart = new LineChart(`Validation ${metric}`, metric);
      curveBox.append(chart.element);
    }
    const styleOf = (trial, rank) =>
      rank === 0 && trial.metric !== null
        ? "best"
        : ["stopped", "failed", "cancelled"].includes(trial.status)
          ? "stopped"
          : "going";
    const series = shown.map((trial, rank) => ({
      ...TRIAL_STYLES[styleOf(trial, rank)],
      label: `Trial ${trial.number}`,
      points: curves.get(trial.number)?.points ?? [],
    }));
    chart?.show(series.reverse(), { log: param("scale") === "log", height: 310, legend: Object.values(TRIAL_STYLES) });

    const trials = shown.filter((trial) => trial.metric !== null);
    const isLog = (name) => run.spec.search.space[name]?.type === "log";
    const room = parallel.clientWidth;
    patch(
      parallel,
      trials.length
        ? parallelCoordinates({ trials, names, isLog, metric: metric ?? "metric", room })
        : nothing("No trial has reported."),
    );
  }

  function highlight(number) {
    parallel.querySelector(".lit")?.classList.remove("lit");
    parallel.querySelector(`[data-trial="${number}"]`)?.classList.add("lit");
  }

  const plots = h("div.charts", curveBox, card("Hyperparameters", parallel));
  new ResizeObserver(() => requestAnimationFrame(() => drawn && plots.isConnected && draw(drawn))).observe(tools);
  return {
    element: h("div.stack", tools, plots, board),
    load: (run) => Promise.all([loadCharts(), fetchCurves(run, run.trials)]),
    draw,
  };
}

/** A score after a short rung is less reliable than one at the full length, so stopped trials rank below the rest. */
function leaderboardOrder({ trials, result }, mode) {
  const tier = ({ id, status, metric }) => {
    if (id === result?.best_trial) return 0;
    if (metric === null) return status === "failed" ? 5 : 4;
    return status === "completed" ? 1 : status === "stopped" ? 3 : 2;
  };
  const ranked = trials.toSorted((a, b) => tier(a) - tier(b) || inOrder(a.metric, b.metric, mode === "max"));
  return ranked.map((trial, index) => ({ ...trial, rank: index + 1, won: trial.id === result?.best_trial }));
}

function varyingNames({ trials }) {
  const names = [...new Set(trials.flatMap((trial) => Object.keys(trial.hyperparameters)))];
  const varying = names.filter(
    (name) => new Set(trials.map((trial) => JSON.stringify(trial.hyperparameters[name]))).size > 1,
  );
  return varying.length ? varying : names;
}

function searchWords({ spec, trials }, metric, mode) {
  const stopped = trials.filter((trial) => trial.status === "stopped").length;
  const goal = metric && `${mode === "max" ? "highest" : "lowest"} ${metric} wins`;
  return [spec.search.searcher, goal, stopped && `${plural(stopped, "trial")} stopped early`]
    .filter(Boolean)
    .join(" · ");
}

/** Each setting's mean and spread, if trials repeat settings with other seeds or folds. */
function repeatsCard({ repeats, spec }) {
  if (!repeats?.settings.some(({ trials }) => trials > 1)) return null;
  const { metric } = spec.search;
  const numeric = (label, cell) => ({ label, style: "number", cell });
  const figure = (label, key) => numeric(label, (row) => metricValue(metric, row[key]));
  const names = Object.keys(repeats.settings[0].hyperparameters);
  const columns = [
    ...names.map((name) => ({ label: name, cell: (row) => hyperparameterText(row.hyperparameters[name]) })),
    numeric("Trials", ({ trials, left_out: more }) => count(trials) + (more ? ` of ${count(trials + more)}` : "")),
    figure(`Mean ${metric}`, "mean"),
    figure("Standard deviation", "std"),
    figure("Lowest", "min"),
    figure("Highest", "max"),
  ];
  const rows = repeats.settings.slice(0, MOST_SETTINGS);
  const some =
    rows.length < repeats.settings.length ? `The best ${rows.length} of ${count(repeats.settings.length)}. ` : "";
  return card(
    `Settings, over ${repeats.over.join(" and ")}`,
    pagedTable({ columns, rows, keyOf: (row) => JSON.stringify(row.hyperparameters), size: rows.length, stacks: true }),
    h("p.hint", `${some}Only trials that were trained to the end count.`),
  );
}

function leaderboard(rows, names, metric, highlight) {
  const picked = listParam("pick");
  const sortable = (name, label, by, cell, style) => ({ name, label, by, cell, style });
  const trialCell = (trial) => [
    // One that has not begun may have no page yet.
    trial.batches > 0 || trial.error
      ? h("a", { href: runLink(trial.id) }, `Trial ${trial.number}`)
      : `Trial ${trial.number}`,
    trial.won && h("span.tag.kind", "winner"),
    trial.error && h("div.cause.whole", plainText(trial.error)),
  ];
  const columns = [
    { label: "", style: "pick", cell: (trial) => pickTick(trial.id, picked) },
    sortable(
      "rank",
      "Rank",
      (trial) => trial.rank,
      (trial) => (trial.metric === null ? ABSENT : count(trial.rank)),
    ),
    sortable("trial", "Trial", (trial) => trial.number, trialCell, "lead"),
    sortable(
      "metric",
      capitalized(metric),
      (trial) => trial.metric,
      (trial) => (trial.metric === null ? ABSENT : metricValue(metric, trial.metric)),
      "number",
    ),
    sortable(
      "status",
      "Status",
      (trial) => trial.status,
      (trial) => badge(trial.status),
    ),
    sortable(
      "batches",
      "Batches",
      (trial) => trial.batches,
      (trial) => count(trial.batches),
      "number",
    ),
    ...names.map((name) =>
      sortable(
        `space.${name}`,
        name,
        (trial) => trial.hyperparameters[name],
        (trial) => hyperparameterText(trial.hyperparameters[name]),
        "number",
      ),
    ),
  ];
  const rowAttributes = ({ number }) => ({
    onpointerenter: () => highlight(number),
    onpointerleave: () => highlight(null),
  });
  return pagedTable({ columns, rows, keyOf: (trial) => trial.id, stacks: true, rowAttributes });
}
