// The list of runs. The server filters, sorts and pages it.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { ABSENT, capitalized, count, duration, metricValue, plainText, plural, shareDone } from "./format.js";
import { adjust, linkWith, listParam, pageParam, param, runLink } from "./place.js";
import { changeDetector, isLive } from "./poller.js";
import { askToStart } from "./start.js";
import {
  badge,
  pager,
  paramSelect,
  paramTick,
  pickBar,
  pickTick,
  progressBar,
  sortHeader,
  tagLinks,
  timeAgo,
} from "./widgets.js";

const RUNS_A_PAGE = 50;
const TYPING_PAUSE_MS = 250;
const FILTERS = ["q", "name", "status", "owner", "tag"];
const STATUSES = ["running", "paused", "completed", "failed", "cancelled"];

export function runsPage() {
  const [heading, filters, list] = [h("h1", "Runs"), h("div.filters"), h("div")];
  let typing;
  const search = h("input", {
    type: "search",
    placeholder: "Filter by id, name, owner or tag",
    "aria-label": "Filter runs",
    oninput() {
      clearTimeout(typing);
      typing = setTimeout(() => search.isConnected && adjust({ q: search.value.trim(), page: "" }), TYPING_PAUSE_MS);
    },
  });
  const toolbar = h("div.toolbar", { hidden: true }, search, filters);
  const start = h("button.primary", { onclick: askToStart }, "New run");
  const answerChanged = changeDetector();
  let answer, answered;

  async function refresh(asked) {
    document.title = "Runs · steptrain";
    if (document.activeElement !== search) search.value = param("q");
    const page = pageParam("page");
    const query = Object.fromEntries([...FILTERS, "sort", "order"].map((name) => [name, param(name)]));
    Object.assign(query, { limit: RUNS_A_PAGE, offset: (page - 1) * RUNS_A_PAGE });
    if (asked || answered !== JSON.stringify(query)) answer = await get("summaries", query);
    answered = JSON.stringify(query);
    if (page > 1 && !answer.runs.length && list.isConnected) adjust({ page: Math.ceil(answer.total / RUNS_A_PAGE) });

    toolbar.hidden = !answer.all;
    const filtered = answer.total === answer.all ? "" : `${count(answer.total)} of `;
    patch(heading, "Runs", answer.all > 0 && h("span.muted", ` ${filtered}${count(answer.all)}`));
    patch(filters, filterControls(answer));
    patch(list, runList(answer, page), pickBar(listParam("pick")));
    return { live: answer.runs.some((run) => isLive(run.status)), changed: answerChanged(answer) };
  }

  return { element: h("div", h("div.heading", heading, start), toolbar, list), refresh };
}

function filterControls({ owners, tags }) {
  const select = (name, choices) =>
    paramSelect(name, capitalized(name), [["", `Any ${name}`], ...choices], { page: "" });
  const twice = (words) => [words, words];
  return [
    select(
      "status",
      STATUSES.map((status) => [status, capitalized(status)]),
    ),
    select("owner", owners.map(twice)),
    select("tag", tags.map(twice)),
    param("name") && select("name", []),
    canGroup() && paramTick("group", "Group by name", "", "no"),
  ];
}

/** Groups would break up a ranking. */
const canGroup = () => ["", "created", "name"].includes(param("sort"));

function runList(answer, page) {
  if (!answer.all) return firstSteps();
  if (!answer.total) {
    const cleared = linkWith(Object.fromEntries([...FILTERS, "page"].map((name) => [name, ""])));
    return h(
      "div.empty",
      { key: "none" },
      h("h2", "No run matches"),
      h("a.button", { href: cleared }, "Clear the filters"),
    );
  }
  const grouped = canGroup() && param("group") === "";
  const picked = listParam("pick");
  const groups = [...Map.groupBy(answer.runs, (run) => (grouped ? run.name : ""))].map(([name, runs]) =>
    h(
      "tbody",
      { key: name },
      grouped && groupRow(name, answer.groups[name] ?? runs.length),
      runs.map((run) => runRow(run, picked, grouped)),
    ),
  );
  return [h("div.card.flush", h("table.runs", runHeader(), groups)), pager(page, RUNS_A_PAGE, answer.total)];
}

function runHeader() {
  const sortable = (label, name, style) => {
    const [active, descending] = [(param("sort") || "created") === name, param("order") !== "asc"];
    const ascending = active ? descending : name === "name" || name === "status";
    const onclick = () => adjust({ sort: name === "created" ? "" : name, order: ascending ? "asc" : "", page: "" });
    return sortHeader(label, { active, descending, onclick, style });
  };
  return h(
    "thead",
    h(
      "tr",
      h("th.pick", { scope: "col", "aria-label": "Select" }),
      sortable("Run", "name"),
      sortable("Status", "status"),
      sortable("Progress", "progress"),
      h("th.optional", { scope: "col" }, "Time left"),
      sortable("Best", "best"),
      h("th.optional", { scope: "col" }, "Owner"),
      sortable("Started", "created"),
    ),
  );
}

function groupRow(name, total) {
  const link = h("a", { href: linkWith({ name, page: "" }), title: "Show only runs of this name" }, name);
  return h("tr.group", h("th", { scope: "rowgroup", colspan: 8 }, link, h("span.muted", plural(total, "run"))));
}

function runRow(run, picked, grouped) {
  const { trials_done: done, trials_total: total, seconds_left: left } = run.progress;
  const waiting = run.waiting && h("span.waiting", { title: run.waiting.message }, "waiting");
  const share = run.progress.features_done != null ? "features" : run.fraction == null ? "" : shareDone(run.fraction);
  const amount = total != null ? `${count(done)}/${count(total)}` : share;
  return h(
    "tr.run",
    { key: run.id },
    h("td.pick", pickTick(run.id, picked)),
    h(
      "td.who",
      h("a.id", { href: runLink(run.id) }, run.id),
      !grouped && h("span.muted", run.name),
      run.is_search && h("span.tag.kind", "search"),
      tagLinks(run.tags),
      run.error && h("div.cause", { title: plainText(run.error) }, plainText(run.error)),
    ),
    h("td.state", badge(run.status)),
    h("td.amount", h("div", progressBar(run.fraction, run.status), h("span.muted", amount))),
    h("td.left", waiting || (left == null ? h("span.optional.muted", ABSENT) : duration(left))),
    h(
      "td.best",
      run.best ? [metricValue(run.best.metric, run.best.value), " ", h("span.muted", run.best.metric)] : ABSENT,
    ),
    h("td.optional.owner", run.owner ?? h("span.muted", ABSENT)),
    h("td.when.muted", timeAgo(run.created_at)),
  );
}

function firstSteps() {
  const local = ["localhost", "127.0.0.1", "[::1]"].includes(location.hostname);
  return h(
    "div.empty.card",
    { key: "first" },
    h("h2", "No runs yet"),
    h("p.muted", "Train a small network on the MNIST sample that ships with steptrain. It takes a few seconds."),
    h("button.primary", { onclick: askToStart }, "Start your first run"),
    h("p.muted", "Or, in a terminal:"),
    h("pre", local ? "" : `steptrain login ${location.origin}\n`, "steptrain run --set data=mnist-sample"),
  );
}
