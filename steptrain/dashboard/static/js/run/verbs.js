// The buttons that control a run.

import { get, post, request, runPath } from "../api.js";
import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { ask } from "../forms.js";
import { lastParams, linkBack } from "../place.js";
import { isLive } from "../poller.js";
import { newSpareId, numberOrText, parsedChanges, postNewRun } from "../start.js";
import { toast, working } from "../widgets.js";

const STUCK_MS = 10_000;

const CHANGES_FIELD = {
  name: "json",
  label: "Changes to the spec",
  rows: 3,
  placeholder: "optimizer.lr=0.0003",
  hint: "JSON, or KEY=VALUE on each line.",
};

/** The buttons that apply to the run's status. `changed` is called after each. */
export function verbButtons(run, changed) {
  const [isSearch, isTrial] = [Boolean(run.spec.search), run.search !== null];
  const button = (key, words, work, style) =>
    h("button", { key, class: style, onclick: working(() => work(run).finally(changed)) }, words);
  const fork = run.has_checkpoint && button("fork", "Fork", askToFork);
  if (isTrial) return fork;
  // A run that failed or reached its limit usually needs a change before it can continue.
  const hours = run.spec.limits.compute_hours;
  const needsChange = run.status === "failed" || (hours != null && run.progress.compute_seconds >= 3600 * hours);
  const resume = needsChange ? askToResume : () => post(runPath(run.id, "resume"));
  const canResume = ["paused", "failed"].includes(run.status) && run.error?.code !== "no_result";
  return [
    // One key for both, so that the focus stays on the button as it turns from one into the other.
    isLive(run.status) && button("hold", "Pause", () => post(runPath(run.id, "pause"))),
    isStuck(run) && button("restart", "Resume", () => post(runPath(run.id, "resume"))),
    canResume && button("hold", "Resume", resume, "primary"),
    !isSearch && run.status !== "cancelled" && button("extend", "Extend", askToExtend),
    fork,
    !["completed", "cancelled"].includes(run.status) && button("cancel", "Cancel", askToCancel),
    button("delete", "Delete", askToDelete, "risky"),
  ];
}

/** Its step may be lost, and resuming starts another without waiting for the watchdog. */
const isStuck = ({ waiting }) => waiting?.reason === "unknown" && Date.now() - new Date(waiting.since) > STUCK_MS;

const orChanges =
  (...own) =>
  (key) =>
    key === undefined || own.includes(key) ? key : "json";

/** For a run of the user's own code: that it does not see edits, and how to give it them. */
export function snapshotAdvice({ id, spec, search }) {
  if (!spec.code || search) return null;
  const kept = "keeps a snapshot of your code from when it was uploaded, so Resume does not see your edits.";
  if (spec.search) return `The search ${kept} To use fixed code, start a new search.`;
  return [
    `The run ${kept} To use fixed code, run this in your project: `,
    h("code.command", `steptrain resume ${id} --code .`),
  ];
}

function askToResume(run) {
  return ask({
    title: `Resume ${run.id}`,
    text: [
      `It ${run.has_checkpoint || run.spec.search ? "goes on from its newest checkpoint" : "starts again"}, with any changes that you give. `,
      snapshotAdvice(run),
    ],
    fields: [CHANGES_FIELD],
    action: "Resume",
    fieldFor: orChanges(),
    submit: ({ json }) => post(runPath(run.id, "resume"), { spec: parsedChanges(json) }),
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
      post(runPath(run.id, "extend"), { epochs: numberOrText(values.epochs), spec: parsedChanges(values.json) }),
  });
}

export async function askToFork(run, from = "latest") {
  const { checkpoints } = await get(runPath(run.id, "checkpoints"));
  if (!checkpoints.length) return toast("There is no checkpoint to fork from.");
  const choices = checkpoints.map(({ id, batch, best }) => [id, `Batch ${count(batch)}${best ? " (best)" : ""}`]);
  const { spec, progress, result } = run;
  const length = spec.batches ? plural(spec.batches, "batch", "batches") : plural(spec.epochs, "epoch");
  const isAtEnd = result && !result.stopped_early;
  const hint = isAtEnd
    ? `This run has trained all of its ${length}. From its last checkpoint, a fork trains only if you give more.`
    : `Counted from this run's start. It has finished ${plural(progress.epoch, "epoch")}.`;
  const spareId = newSpareId();
  return ask({
    title: `Fork ${run.id}`,
    text: "A new run goes on from a copy of the checkpoint, with this run's present settings and your changes.",
    fields: [
      { name: "checkpoint", label: "Checkpoint", value: from, choices: [["latest", "The latest"], ...choices] },
      { name: "id", label: "New id", placeholder: spareId },
      { name: "epochs", label: "Epochs in all", placeholder: `as now: ${length}`, hint, wide: true },
      CHANGES_FIELD,
    ],
    action: "Fork",
    fieldFor: orChanges("checkpoint", "id", "epochs"),
    submit({ checkpoint, id, epochs, json }) {
      const changes = { ...(epochs && { epochs: numberOrText(epochs) }), ...parsedChanges(json) };
      return postNewRun(runPath(run.id, "fork"), { checkpoint, spec: changes }, { typedId: id, spareId });
    },
  });
}

function askToCancel(run) {
  return ask({
    title: `Cancel ${run.id}?`,
    text: "It stops and cannot be resumed. Its checkpoints stay, and can be forked.",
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
      const others = (lastParams("").pick ?? "").split(",").filter((id) => id !== run.id);
      location.replace(linkBack("", { pick: others.join(",") }));
    },
  });
}
