// The buttons that control a run.

import { get, post, request, runPath } from "./api.js";
import { h } from "./dom.js";
import { count, plural } from "./format.js";
import { ask } from "./forms.js";
import { runLink } from "./place.js";
import { isLive } from "./poller.js";
import { numberOrText, ownerHeader, parsedJson } from "./start.js";
import { toast, working } from "./widgets.js";

const CHANGES_FIELD = {
  name: "json",
  label: "Changes to the spec, as JSON",
  rows: 3,
  placeholder: '{"optimizer": {"lr": 0.0003}}',
};

/** The buttons that apply to the run's status. `changed` is called after each. */
export function verbButtons(run, changed) {
  const [isSearch, isTrial] = [Boolean(run.spec.search), run.search !== null];
  const button = (key, words, work, style) =>
    h("button", { key, class: style, onclick: working(() => work(run).finally(changed)) }, words);
  const canFork = isSearch ? run.status === "completed" : run.progress.batches_done > 0;
  const fork = canFork && button("fork", "Fork", askToFork);
  if (isTrial) return fork;
  // A run that failed or reached its limit usually needs a change before it can continue.
  const hours = run.spec.limits.compute_hours;
  const needsChange = run.status === "failed" || (hours != null && run.progress.compute_seconds >= 3600 * hours);
  const resume = needsChange ? askToResume : () => post(runPath(run.id, "resume"));
  return [
    // One key for both, so that the focus stays on the button as it turns from one into the other.
    isLive(run.status) && button("hold", "Pause", () => post(runPath(run.id, "pause"))),
    ["paused", "failed"].includes(run.status) && button("hold", "Resume", resume, "primary"),
    !isSearch && run.status !== "cancelled" && button("extend", "Extend", askToExtend),
    fork,
    !["completed", "cancelled"].includes(run.status) && button("cancel", "Cancel", askToCancel),
    button("delete", "Delete", askToDelete, "risky"),
  ];
}

const orChanges =
  (...own) =>
  (key) =>
    key === undefined || own.includes(key) ? key : "json";

function askToResume(run) {
  return ask({
    title: `Resume ${run.id}`,
    text: "It goes on from its newest checkpoint, with any changes that you give.",
    fields: [CHANGES_FIELD],
    action: "Resume",
    fieldFor: orChanges(),
    submit: ({ json }) => post(runPath(run.id, "resume"), { spec: parsedJson(json) }),
  });
}

function askToExtend(run) {
  const epochs = Math.max(run.spec.batches ? 0 : run.spec.epochs, run.progress.epoch, 1);
  return ask({
    title: `Extend ${run.id}`,
    text: `It has finished ${plural(run.progress.epoch, "epoch")}.`,
    fields: [{ name: "epochs", label: "Epochs in all", value: String(2 * epochs), wide: true }, CHANGES_FIELD],
    action: "Extend",
    fieldFor: orChanges("epochs"),
    submit: (values) =>
      post(runPath(run.id, "extend"), { epochs: numberOrText(values.epochs), spec: parsedJson(values.json) }),
  });
}

export async function askToFork(run, from = "latest") {
  const { checkpoints } = await get(runPath(run.id, "checkpoints"));
  if (!checkpoints.length) return toast("There is no checkpoint to fork from.");
  const choices = checkpoints.map(({ id, batch, best }) => [id, `Batch ${count(batch)}${best ? " (best)" : ""}`]);
  return ask({
    title: `Fork ${run.id}`,
    text: "A new run goes on from a copy of the checkpoint. Its epochs count from this run's start.",
    fields: [
      { name: "checkpoint", label: "Checkpoint", value: from, choices: [["latest", "The latest"], ...choices] },
      { name: "id", label: "New id", placeholder: "random" },
      CHANGES_FIELD,
    ],
    action: "Fork",
    fieldFor: orChanges("checkpoint", "id"),
    async submit({ checkpoint, id, json }) {
      const options = { query: { id }, headers: ownerHeader() };
      location.hash = runLink(
        (await post(runPath(run.id, "fork"), { checkpoint, spec: parsedJson(json) }, options)).id,
      );
    },
  });
}

function askToCancel(run) {
  return ask({
    title: `Cancel ${run.id}?`,
    text: "It stops for good and cannot be resumed. Its checkpoints stay, and can be forked.",
    action: "Cancel the run",
    dismiss: "Keep it",
    danger: true,
    submit: () => post(runPath(run.id, "cancel")),
  });
}

function askToDelete(run) {
  return ask({
    title: `Delete ${run.id}?`,
    text: `Its ${run.spec.search ? "trials, " : ""}checkpoints, metrics and logs are removed. This cannot be undone.`,
    action: "Delete the run",
    dismiss: "Keep it",
    danger: true,
    async submit() {
      await request("DELETE", runPath(run.id));
      location.replace("#/");
    },
  });
}
