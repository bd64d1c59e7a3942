// The figures at the head of a run's page.

import { h } from "../dom.js";
import {
  ABSENT,
  capitalized,
  count,
  duration,
  mainScores,
  measured,
  metricValue,
  plural,
  shareDone,
  shownStatus,
  splitsOf,
} from "../format.js";
import { runLink } from "../place.js";
import { isLive } from "../poller.js";
import { progressBar } from "../widgets.js";

const MOST_SCORES = 3;

/** The host has an estimate only while a step trains. Between steps, use the last pace, or else the mean. */
export function timeEstimator() {
  let secondsABatch = null;
  return ({ progress, parent }) => {
    const { batches_done: done, batches_total: total, seconds_left: estimate } = progress;
    if (estimate != null && total > done) secondsABatch = estimate / (total - done);
    // A fork counts its parent's batches, but not their seconds.
    const pace = secondsABatch ?? (done && !parent ? progress.compute_seconds / done : null);
    return estimate ?? (total && pace !== null ? pace * Math.max(0, total - done) : null);
  };
}

function headFigure(name, value, more) {
  return h("div", { key: name }, h("dt", name), h("dd", h("b", value), more && h("span.muted", more)));
}

export function figures(run, secondsLeft) {
  const { progress, result, spec } = run;
  const seconds = progress.compute_seconds;
  return h(
    "dl.figures.card",
    progressFigure(run),
    !spec.search && [epochFigure(run), headFigure("Training loss", measured(result?.final_loss ?? progress.loss))],
    result?.best_trial &&
      headFigure("Winner", h("a", { href: runLink(result.best_trial) }, `Trial ${result.best_trial.match(/\d+$/)[0]}`)),
    scoreFigures(result),
    bestFigure(run),
    isLive(run.status) && !spec.search && headFigure("Time left", duration(run.waiting ? null : secondsLeft)),
    headFigure("Compute", duration(seconds), seconds >= 60 && `${count(Math.round(seconds))} seconds`),
    exactnessFigure(run.exactness),
  );
}

function progressFigure(run) {
  const { progress, spec } = run;
  const share = (fraction) => [shareDone(fraction), progressBar(fraction, shownStatus(run))];
  if (progress.features_done != null)
    return headFigure("Features", share(progress.features_done), "of frozen layers, before training");
  const [done, total, ...unit] = spec.search
    ? [progress.trials_done, progress.trials_total, "trial"]
    : [progress.batches_done, progress.batches_total, "batch", "batches"];
  if (total) return headFigure("Progress", share(done / total), `${count(done)} of ${plural(total, ...unit)}`);
  const none = isLive(run.status) ? "starting" : "no batch was kept";
  return headFigure("Progress", [ABSENT, progressBar(0, run.status)], done ? plural(done, ...unit) : none);
}

/** A result counts an epoch that was only begun, and so does the epoch of its best value. */
function epochFigure({ progress, result, spec }) {
  const epochs = result?.total_epochs ?? progress.epoch;
  const remarks = [
    !spec.batches && `of ${count(spec.epochs)}`,
    epochs > progress.epoch && (epochs > 1 ? "the last in part" : "in part"),
    result?.stopped_early && "stopped early",
  ];
  return headFigure("Epochs", count(epochs), remarks.filter(Boolean).join(", "));
}

/** The main split's first scores, and one for each further split. */
function scoreFigures(result) {
  return splitsOf(result)
    .slice(0, 1 + MOST_SCORES)
    .map((split, index) =>
      mainScores(result, split)[1]
        .slice(0, index ? 1 : MOST_SCORES)
        .map(([name, value]) => headFigure(capitalized(`${split} ${name}`), metricValue(name, value))),
    );
}

function bestFigure({ monitored, result, spec }) {
  if (!monitored) return null;
  const when = spec.search ? "by each trial's last value" : result?.best && `in epoch ${count(result.best.epoch)}`;
  return headFigure(`Best ${monitored.metric}`, metricValue(monitored.metric, monitored.value), when);
}

function exactnessFigure({ status, checks, batch }) {
  const remarks = {
    unchecked: "no resume compared",
    verified: `at ${plural(checks, "resume")}`,
    broken: batch !== null && `at batch ${count(batch)}`,
  };
  return headFigure("Exactness", h(`span.check.${status}`, capitalized(status)), remarks[status]);
}
