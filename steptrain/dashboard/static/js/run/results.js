// What the evaluation of a classifier found: its confusions, each class's scores, and samples.

import { get, runPath } from "../api.js";
import { h, patch } from "../dom.js";
import { ABSENT, capitalized, count, metricValue, percent, setting, splitsOf } from "../format.js";
import { card, nothing, pagedTable } from "../widgets.js";
import { confusionMatrix } from "./confusion.js";

const MOST_CONFUSED_PAIRS = 10;

export function resultsTab() {
  const [matrix, pictures, rest] = [h("div.columns"), h("div.stack"), h("div.columns")];
  let weights, evaluation;

  async function load({ id, result }) {
    if (weights === result?.weights_sha256) return;
    // The result does not identify a classifier: it omits a long list of classes, and any recipe may have an accuracy.
    const samples = result && (await get(runPath(id, "samples")));
    const found = samples?.split && (await get(runPath(id, "evaluation")));
    [weights, evaluation] = [result?.weights_sha256, found];
    matrix.replaceChildren(...(evaluation ? [confusionMatrix(evaluation), confusedPairs(evaluation)] : []));
    patch(pictures, gallery("Worst mistakes", samples?.mistakes), gallery("Samples", samples?.samples));
  }

  function draw({ result }) {
    if (!result) return patch(rest, h("div.card", nothing("Results come when the run has completed.")));
    const isScored = splitsOf(result).length > 0;
    patch(
      rest,
      evaluation && card("Classes", classTable(evaluation)),
      card("Metrics", isScored ? metricTable(result) : nothing("The run had neither test nor validation data.")),
    );
  }

  return { element: h("div.stack", matrix, pictures, rest), load, draw };
}

/** A row for each metric, and a column for each split. */
function metricTable(result) {
  const splits = splitsOf(result);
  const names = [...new Set(splits.flatMap((split) => Object.keys(result.metrics[split])))];
  const text = (name, value) => (typeof value === "number" ? metricValue(name, value) : setting(value ?? ABSENT));
  const column = (split) => ({
    label: split,
    style: "number",
    cell: (name) => text(name, result.metrics[split][name]),
  });
  const columns = [{ label: "Metric", style: "text", cell: (name) => name }, ...splits.map(column)];
  return pagedTable({ columns, rows: names, keyOf: (name) => name, size: names.length, stacks: splits.length > 2 });
}

function classTable({ per_class: classes }) {
  const numeric = (name, format) => ({
    name,
    label: capitalized(name),
    style: "number",
    by: (row) => row[name],
    cell: (row) => format(row[name]),
  });
  const columns = [
    { name: "class", label: "Class", style: "text", by: (row) => row.label, cell: (row) => row.label },
    numeric("precision", percent),
    numeric("recall", percent),
    numeric("samples", count),
  ];
  return pagedTable({ columns, rows: classes, keyOf: (row) => row.label });
}

function confusedPairs({ per_class: classes, confusions }) {
  const worst = confusions
    .filter(([truth, guess]) => truth !== guess)
    .sort((a, b) => b[2] - a[2])
    .slice(0, MOST_CONFUSED_PAIRS);
  const header = h(
    "tr",
    h("th", "True"),
    h("th", "Predicted"),
    h("th.number", "Samples"),
    h("th.number", "Of the class"),
  );
  const line = ([truth, guess, samples]) =>
    h(
      "tr",
      h("td.text", classes[truth].label),
      h("td.text", classes[guess].label),
      h("td.number", count(samples)),
      h("td.number", percent(samples / classes[truth].samples, 1)),
    );
  const table = h("div.scroll", h("table", h("thead", header), h("tbody", worst.map(line))));
  return card("Most confused", worst.length ? table : nothing("Every sample was classified correctly."));
}

function gallery(title, samples) {
  if (!samples?.length) return null;
  const tile = ({ index, label, predicted, confidence, image }) =>
    h(
      "li",
      { class: label !== predicted && "wrong" },
      image?.startsWith("data:image/")
        ? h("img", { src: image, alt: `Sample ${index}`, title: `Sample ${index}` })
        : h("span.muted", `Sample ${count(index)}`),
      h("span", { title: `Predicted: ${predicted}` }, h("b", predicted), h("span.muted", ` ${percent(confidence, 0)}`)),
      h("span.muted", { title: `True: ${label}` }, label === predicted ? "correct" : `true: ${label}`),
    );
  return card(title, h("ul.gallery", samples.map(tile)));
}
