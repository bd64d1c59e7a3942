// One run or search: its header, and tabs of which only the open one makes calls.
//
// A tab is {element, load, draw}. `load(run)` fetches what is new, and `draw(run, {hasParent})` shows it for the present URL.
// It may have `unsettled()`, which keeps polling on.

import { getIfAny, runPath } from "../api.js";
import { loadCharts } from "../chart.js";
import { h, patch } from "../dom.js";
import { capitalized, flattened, plainText, shownStatus } from "../format.js";
import { linkBack, param, runLink } from "../place.js";
import { changeDetector, isLive } from "../poller.js";
import { badge, breadcrumb, tagLinks, timeAgo, waitingNote } from "../widgets.js";
import { figures, timeEstimator } from "./figures.js";
import { filesTab } from "./files.js";
import { logsTab } from "./logs.js";
import { overviewTab } from "./overview.js";
import { hyperparameterText } from "./parallel.js";
import { checkpointsTab, specTab } from "./records.js";
import { resultsTab } from "./results.js";
import { trialsTab } from "./search.js";
import { snapshotAdvice, verbButtons } from "./verbs.js";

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
  let run, loaded, hasParent;

  async function refresh(asked) {
    if (!element.isConnected) return { live: false };
    const before = run;
    if (asked || !run || isLive(run.status)) {
      [run] = await Promise.all([getIfAny(runPath(id)), !param("tab") && loadCharts()]);
      if (run?.created_at !== before?.created_at) tabs.clear(); // the id has passed to another run
      if (run && (run.created_at !== before?.created_at || !isLive(run.status))) hasParent = await parentExists(run);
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
          h("a.button", { href: linkBack("") }, "All runs"),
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
    patch(
      head,
      runHeading(run, hasParent, refreshNow),
      notices(run),
      figures(run, secondsLeft(run)),
      tabLinks(run, names, name),
    );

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
    if (element.isConnected) tab.draw(run, { hasParent });
    // A run stops a moment before its step commits, so polling continues until nothing changes.
    const changed = runChanged([run.status, run.progress.batches_done]) && before !== undefined;
    return { live: isLive(run.status) || changed || Boolean(tab.unsettled?.()), changed };
  }

  return { element, refresh };
}

/** A run that has the parent's id and is younger than the fork is another one. If the host cannot say, it exists. */
async function parentExists({ parent, created_at: forkedAt }) {
  const found = parent && (await getIfAny(runPath(parent.id)).catch(() => ({ created_at: "" })));
  return Boolean(found) && found.created_at < forkedAt;
}

function runHeading(run, hasParent, changed) {
  const parent = run.parent?.id;
  return [
    breadcrumb(run.search ? [[`runs/${run.search}`, run.search]] : [], h("span.id", run.id)),
    h(
      "div.heading",
      { key: "heading" },
      h("div.title", h("h1", run.name), h("span", { role: "status" }, badge(shownStatus(run)))),
      h("div.buttons", verbButtons(run, changed)),
    ),
    h(
      "p.about",
      h(
        "span",
        "Started ",
        timeAgo(run.created_at),
        run.owner && [" by ", h("a", { href: linkBack("", { owner: run.owner, page: "" }) }, run.owner)],
      ),
      parent &&
        h(
          "span",
          "Forked from ",
          hasParent ? h("a", { href: runLink(parent) }, parent) : `${parent}, which is deleted`,
        ),
      tagLinks(run.spec.tags),
      run.waiting && waitingNote(run.waiting),
    ),
    run.trial && trialLine(run.trial),
  ];
}

function trialLine({ number, hyperparameters, stopped, won }) {
  const outcome = won
    ? "won its search"
    : won === null && !stopped
      ? "is in a search that has no winner yet"
      : "did not win";
  return h(
    "p.about.trial",
    { key: "trial" },
    h("b", `Trial ${number} ${stopped && !won ? "was stopped early, and " : ""}${outcome}.`),
    [...flattened(hyperparameters)].map(([key, value]) => h("code", `${key}=${hyperparameterText(value)}`)),
  );
}

function notices(run) {
  const { error, warnings, spec } = run;
  const advice = snapshotAdvice(run);
  return [
    error &&
      h(
        "section.notice.failure",
        { key: "failure", "aria-label": "Cause" },
        h("h2", `The ${spec.search ? "search" : "run"} failed`),
        h("p", plainText(error.message)),
        advice && h("p.muted", advice),
        error.traceback && h("details", h("summary", "Traceback"), h("pre", plainText(error.traceback))),
      ),
    warnings.length > 0 &&
      h(
        "ul.notice",
        { key: "warnings", "aria-label": "Warnings" },
        warnings.map((words) => h("li", plainText(words))),
      ),
  ];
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
