// One run or search: its header, and tabs of which only the open one makes calls.
//
// A tab is {element, load, draw}. `load(run)` fetches what is new, and `draw(run)` shows it for the present URL.
// It may have `unsettled()`, which keeps polling on.

import { getIfAny, runPath } from "./api.js";
import { loadCharts } from "./chart.js";
import { h, patch } from "./dom.js";
import { filesTab } from "./files.js";
import { ABSENT, capitalized, count, decimal, duration, mainScores, metricValue, plural, shareDone } from "./format.js";
import { logsTab } from "./logs.js";
import { overviewTab } from "./overview.js";
import { linkTo, param, runLink } from "./place.js";
import { changeDetector, isLive } from "./poller.js";
import { checkpointsTab, specTab } from "./records.js";
import { resultsTab } from "./results.js";
import { trialsTab } from "./search.js";
import { verbButtons } from "./verbs.js";
import { badge, progressBar, tagLinks, timeAgo } from "./widgets.js";

const SHARED_TABS = [
  ["results", resultsTab],
  ["files", filesTab],
  ["checkpoints", checkpointsTab],
  ["logs", logsTab],
  ["spec", specTab],
];

export function runPage(id, refreshNow) {
  const [head, body] = [h("div"), h("div")];
  const element = h("div", head, body);
  const tabs = new Map();
  const runChanged = changeDetector();
  const secondsLeft = timeEstimator();
  let run, loaded;

  async function refresh(asked) {
    if (!element.isConnected) return { live: false };
    const before = run;
    if (asked || !run || isLive(run.status)) {
      [run] = await Promise.all([getIfAny(runPath(id)), !param("tab") && loadCharts()]);
      if (run?.created_at !== before?.created_at) tabs.clear(); // the id has passed to another run
      loaded = null;
    }
    if (!element.isConnected) return { live: false };
    if (!run) {
      patch(
        head,
        h(
          "div.empty",
          h("h1", `There is no run ${id}`),
          h("p.muted", "It may have been deleted."),
          h("a.button", { href: "#/" }, "All runs"),
        ),
      );
      body.replaceChildren();
      return { live: false };
    }
    const makers = new Map([run.spec.search ? ["trials", trialsTab] : ["overview", overviewTab], ...SHARED_TABS]);
    if (!run.spec.recipe) makers.delete("files"); // only a recipe logs any
    const names = [...makers.keys()];
    const name = makers.has(param("tab")) ? param("tab") : names[0];
    document.title = `${run.id} · ${run.name} · steptrain`;
    patch(head, runHeading(run, refreshNow), notices(run), figures(run, secondsLeft(run)), tabLinks(run, names, name));

    if (!tabs.has(name)) tabs.set(name, makers.get(name)());
    const tab = tabs.get(name);
    if (body.firstChild !== tab.element) body.replaceChildren(tab.element);
    try {
      if (loaded !== tab) await tab.load(run);
    } catch (error) {
      if (error.status === 404 && !(await getIfAny(runPath(id)))) return refresh(true);
      throw error;
    }
    loaded = tab;
    if (element.isConnected) tab.draw(run);
    // A run stops a moment before its step commits, so polling continues until nothing changes.
    const changed = runChanged([run.status, run.progress.batches_done]) && before !== undefined;
    return { live: isLive(run.status) || changed || Boolean(tab.unsettled?.()), changed };
  }

  return { element, refresh };
}

function runHeading(run, changed) {
  const crumb = (href, words) => [h("a", { href }, words), h("span", { "aria-hidden": "true" }, "/")];
  return [
    h(
      "nav.crumbs",
      { key: "crumbs", "aria-label": "Breadcrumb" },
      crumb("#/", "Runs"),
      run.search && crumb(runLink(run.search), run.search),
      h("span.id", run.id),
    ),
    h(
      "div.heading",
      { key: "heading" },
      h("div.title", h("h1", run.name), h("span", { role: "status" }, badge(run.status))),
      h("div.buttons", verbButtons(run, changed)),
    ),
    h(
      "p.about",
      h(
        "span",
        "Started ",
        timeAgo(run.created_at),
        run.owner && [" by ", h("a", { href: linkTo("", { owner: run.owner }) }, run.owner)],
      ),
      run.parent && h("span", "Forked from ", h("a", { href: runLink(run.parent.id) }, run.parent.id)),
      tagLinks(run.spec.tags),
    ),
  ];
}

function notices({ error, warnings, spec }) {
  return [
    error &&
      h(
        "section.notice.failure",
        { key: "failure", "aria-label": "Cause" },
        h("h2", `The ${spec.search ? "search" : "run"} failed`),
        h("p", error.message),
        error.traceback && h("details", h("summary", "Traceback"), h("pre", error.traceback)),
      ),
    warnings.length > 0 &&
      h(
        "ul.notice",
        { key: "warnings", "aria-label": "Warnings" },
        warnings.map((words) => h("li", words)),
      ),
  ];
}

const bestTitle = (metric) => (metric === "train_loss" ? "Best training loss" : `Best validation ${metric}`);

/** The host has an estimate only while a step trains. Between steps, use the last pace, or else the mean. */
function timeEstimator() {
  let secondsABatch = null;
  return ({ progress, parent }) => {
    const { batches_done: done, batches_total: total, seconds_left: estimate } = progress;
    if (estimate != null && total > done) secondsABatch = estimate / (total - done);
    // A fork counts its parent's batches, but not their seconds.
    const pace = secondsABatch ?? (done && !parent ? progress.compute_seconds / done : null);
    return estimate ?? (total && pace !== null ? pace * Math.max(0, total - done) : null);
  };
}

function figures(run, secondsLeft) {
  const { progress, result, spec } = run;
  const figure = (name, value, more) =>
    h("div", { key: name }, h("dt", name), h("dd", h("b", value), more && h("span.muted", more)));
  const [done, total] = spec.search
    ? [progress.trials_done, progress.trials_total]
    : [progress.batches_done, progress.batches_total];
  const fraction = total ? done / total : 0;
  const amount = total
    ? `${count(done)} of ${spec.search ? plural(total, "trial") : plural(total, "batch", "batches")}`
    : isLive(run.status)
      ? "starting"
      : "no batch was kept";
  const [split, scores] = mainScores(result);
  return h(
    "dl.figures.card",
    figure("Progress", [total ? shareDone(fraction) : ABSENT, progressBar(fraction, run.status)], amount),
    !spec.search &&
      figure(
        "Epochs",
        count(progress.epoch),
        result?.stopped_early ? "stopped early" : !spec.batches && `of ${count(spec.epochs)}`,
      ),
    !spec.search && figure("Training loss", decimal(result?.final_loss ?? progress.loss)),
    result?.best_trial &&
      figure("Winner", h("a", { href: runLink(result.best_trial) }, `Trial ${result.best_trial.match(/\d+$/)[0]}`)),
    scores.slice(0, 3).map(([name, value]) => figure(capitalized(`${split} ${name}`), metricValue(name, value))),
    result?.best &&
      figure(
        bestTitle(result.best.metric),
        metricValue(result.best.metric, result.best.value),
        `in epoch ${result.best.epoch}`,
      ),
    isLive(run.status) && !spec.search && figure("Time left", duration(secondsLeft)),
    figure(
      "Compute",
      duration(progress.compute_seconds),
      progress.compute_seconds >= 60 && `${count(Math.round(progress.compute_seconds))} seconds`,
    ),
  );
}

function tabLinks(run, names, open) {
  const link = (name, index) =>
    h(
      "a",
      { key: name, href: runLink(run.id, { tab: index > 0 && name }), "aria-current": name === open && "page" },
      capitalized(name),
    );
  return h("nav.tabs", { key: "tabs", "aria-label": "Parts of the run" }, names.map(link));
}
