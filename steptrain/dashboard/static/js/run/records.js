// The tabs for a run's checkpoints, and for its spec and environment.

import { get, runPath } from "../api.js";
import { h, patch } from "../dom.js";
import { byteSize, count, flattened, percent, setting, shownSpec } from "../format.js";
import { changeDetector, isLive } from "../poller.js";
import { card, facts, nothing, pagedTable, timeAgo, working } from "../widgets.js";
import { downloadCheckpoint, saveFile } from "./downloads.js";
import { askToFork } from "./verbs.js";

// The kind "best" says why a checkpoint was saved, and a later one may be better.
const KINDS = { best: "improved" };

export function checkpointsTab() {
  const element = h("div");
  const downloading = new Map();
  let checkpoints = [];

  function draw(run) {
    const download = ({ id }) =>
      working(async () => {
        try {
          await downloadCheckpoint(run.id, id, (fraction) => {
            downloading.set(id, fraction);
            draw(run);
          });
        } finally {
          downloading.delete(id);
          draw(run);
        }
      });
    const buttons = (each) => [
      h(
        "button",
        { onclick: download(each) },
        downloading.has(each.id) ? percent(downloading.get(each.id), 0) : "Download",
      ),
      h("button", { onclick: working(() => askToFork(run, each.id)) }, "Fork"),
    ];
    const kind = (each) => [
      h("span", { title: each.note }, each.cause ? `${each.kind}: ${each.cause}` : (KINDS[each.kind] ?? each.kind)),
      each.best && h("span.tag.kind", "best"),
    ];
    const columns = [
      { label: "Batch", style: "number", cell: (each) => count(each.batch) },
      { label: "Epoch", style: "optional", cell: (each) => count(each.epoch) },
      { label: "Kind", style: "words", cell: kind },
      { label: "Id", style: "optional", cell: (each) => h("code", each.id) },
      {
        label: "Weights",
        style: "optional",
        cell: (each) => h("code", { title: each.weights_sha256 }, each.weights_sha256.slice(0, 12)),
      },
      { label: "Size", style: "optional", cell: (each) => byteSize(each.size_bytes) },
      { label: "Saved", style: "optional", cell: (each) => timeAgo(each.created_at) },
      { label: "Actions", style: "actions", cell: buttons },
    ];
    const none = run.spec.search
      ? "A search's checkpoints are its winner's, and it has none."
      : "There are no checkpoints.";
    const table = [
      pagedTable({ columns, rows: checkpoints, keyOf: (each) => each.id }),
      h(
        "p.hint",
        "A download is the model's state as steptrain keeps it. For plain weights: ",
        h("code", `steptrain export ${run.id} -o model.safetensors`),
      ),
    ];
    patch(
      element,
      card("Checkpoints", checkpoints.length ? table : nothing(isLive(run.status) ? "No checkpoints yet." : none)),
    );
  }

  return { element, draw, load: async (run) => ({ checkpoints } = await get(runPath(run.id, "checkpoints"))) };
}

export function specTab() {
  const element = h("div.columns");
  let [environment, changes] = [{}, []];
  const runMoved = changeDetector();

  async function load(run) {
    const moved = runMoved([run.status, run.progress.step, run.progress.batches_done > 0, run.spec]);
    if (!moved && Object.keys(environment).length) return;
    const timelines = [run.id, run.result?.best_trial].filter(Boolean).map((id) => get(runPath(id, "timeline")));
    const [own, winners = own] = await Promise.all(timelines);
    [environment, changes] = [winners.environment, own.changes];
  }

  function draw(run) {
    const spec = shownSpec(run.spec);
    const save = () =>
      saveFile(`${run.id}-spec.json`, new Blob([JSON.stringify(spec, null, 2)], { type: "application/json" }));
    const pairs = (mapping) => [...flattened(mapping)].map(([key, value]) => [key, setting(value)]);
    const known = [...pairs(environment), ...(run.result ? [["weights_sha256", run.result.weights_sha256]] : [])];
    patch(
      element,
      h(
        "section.card",
        { "aria-label": "Spec" },
        h("header", h("h2", "Spec"), h("button", { onclick: save }, "Download JSON")),
        facts(withChanges(pairs(spec), changes)),
      ),
      card("Environment", known.length ? facts(known) : nothing("It is recorded once training has begun.")),
    );
  }

  return { element, load, draw };
}

/** Put each changed key's earlier values below its present one, newest first. */
function withChanges(pairs, changes) {
  const [values, changed] = [new Map(pairs), Map.groupBy(changes, ({ key }) => key)];
  const earlier = ({ old, after_batch: batch }) =>
    h("mark", `was ${setting(old ?? "unset")} up to batch ${count(batch)}`);
  return [...new Set([...values.keys(), ...changed.keys()])].map((key) => [
    key,
    [values.get(key) ?? "unset", changed.get(key)?.toReversed().map(earlier)],
  ]);
}
