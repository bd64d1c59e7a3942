// Parallel coordinates: an axis for each hyperparameter and one for the metric, and a line for each trial.

import { h } from "../dom.js";
import { decimal, isAccuracy, metricValue, setting } from "../format.js";
import { inOrder } from "../widgets.js";

const PARALLEL = { height: 320, top: 44, bottom: 14, side: 64, leastGap: 96, mostLabels: 12 };

export function hyperparameterText(value) {
  return typeof value === "number" && !Number.isInteger(value) ? decimal(value) : setting(value);
}

/** `trials` are best first, and each has a metric. `isLog` says which of `names` are drawn on a log scale. */
export function parallelCoordinates({ trials, names, isLog, metric, room }) {
  const { height, top, bottom, side, leastGap } = PARALLEL;
  const axes = [
    ...names.map((name) =>
      axisOf(
        name,
        trials.map((trial) => trial.hyperparameters[name]),
        isLog(name),
        hyperparameterText,
      ),
    ),
    axisOf(
      metric,
      trials.map((trial) => trial.metric),
      false,
      (value) => metricValue(metric, value),
      (tick) => (isAccuracy(metric) && tick >= 0 && tick <= 1 ? `${decimal(100 * tick)}%` : decimal(tick)),
    ),
  ];
  const width = Math.max(room, 2 * side + leastGap * (axes.length - 1));
  const gap = (width - 2 * side) / Math.max(1, axes.length - 1);
  const x = (index) => Math.round(side + index * gap);
  const y = (share) => (height - bottom - share * (height - top - bottom)).toFixed(1);
  const line = (trial, rank) => {
    const d = axes.map((axis, index) => `${index ? "L" : "M"}${x(index)} ${y(axis.shares[rank])}`).join("");
    const style = { "--rank": `${Math.round((100 * rank) / trials.length)}%` };
    const values = axes.map((axis) => `${axis.name}: ${axis.texts[rank]}`);
    return h(
      "path",
      { key: trial.id, d, style, "data-trial": trial.number, class: rank === 0 && "leader" },
      h("title", [`Trial ${trial.number}`, ...values].join("\n")),
    );
  };
  const shortened = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);
  const drawAxis = (axis, index) =>
    h(
      "g.axis",
      h("line", { x1: x(index), x2: x(index), y1: y(0), y2: y(1) }),
      h("text.name", { x: x(index), y: 22 }, shortened(axis.name, 18), h("title", axis.name)),
      axis.ticks.map(([share, words]) => h("text", { x: x(index) + 6, y: y(share), dy: 4 }, shortened(words, 14))),
    );
  const label = `Parallel coordinates of ${trials.length} trials. The leaderboard gives their values.`;
  return h(
    "svg.parallel",
    { width, height, role: "img", "aria-label": label, class: trials.length > 100 && "crowded" },
    h("g.trials", trials.map(line).reverse()),
    axes.map(drawAxis),
  );
}

/** Where each value lies along its axis, from 0 to 1, and the axis's labels. */
function axisOf(name, values, log, format, formatTick = format) {
  const texts = values.map(format);
  const kinds = [...new Map(texts.map((text, index) => [text, values[index]]))].sort((a, b) => inOrder(a[1], b[1]));
  const continuous = values.every((value) => typeof value === "number") && kinds.length > 1;
  if (!continuous) {
    const places = new Map(kinds.map(([text], index) => [text, kinds.length > 1 ? index / (kinds.length - 1) : 0.5]));
    const every = Math.ceil(kinds.length / PARALLEL.mostLabels);
    const ticks = [...places].filter((_, index) => index % every === 0).map(([text, share]) => [share, text]);
    return { name, texts, ticks, shares: texts.map((text) => places.get(text)) };
  }
  const [to, from] = log && kinds[0][1] > 0 ? [Math.log, Math.exp] : [Number, Number];
  const [least, most] = [to(Math.min(...values)), to(Math.max(...values))];
  const shareOf = (value) => (to(value) - least) / (most - least);
  const even = [0, 0.25, 0.5, 0.75, 1].map((share) => from(least + share * (most - least)));
  const rounded = even.map((value) => Number(value.toPrecision(3)));
  const marks = values.every(Number.isInteger)
    ? kinds.length <= 5
      ? kinds.map(([, value]) => value)
      : even.map(Math.round)
    : new Set(rounded).size === even.length
      ? rounded
      : even;
  return {
    name,
    texts,
    ticks: marks.map((value) => [Math.min(1, Math.max(0, shareOf(value))), formatTick(value)]),
    shares: values.map(shareOf),
  };
}
