// Small parts that several pages share.

import { h, patch } from "./dom.js";
import { ago, capitalized, clockTime, count, fullTime } from "./format.js";
import { adjust, linkBack, linkTo, listParam, pageParam, param } from "./place.js";

export const badge = (status) => h("span.badge", { class: status }, capitalized(status));
export const timeAgo = (iso) => h("time", { datetime: iso, title: fullTime(iso) }, ago(iso));
export const nothing = (words) => h("p.nothing", words);
export const card = (title, ...children) => h("section.card", { "aria-label": title }, h("h2", title), children);

export function tagLinks(tags) {
  return Object.entries(tags).map(([key, value]) =>
    h("a.tag", { href: linkBack("", { tag: `${key}=${value}`, page: "" }) }, value === "" ? key : `${key}=${value}`),
  );
}

/** `above` are the [path, words] of the pages between the list of runs and this one. */
export function breadcrumb(above, own) {
  const crumb = ([path, words]) => [h("a", { href: linkBack(path) }, words), h("span", { "aria-hidden": "true" }, "/")];
  return h("nav.crumbs", { key: "crumbs", "aria-label": "Breadcrumb" }, [["", "Runs"], ...above].map(crumb), own);
}

export function progressBar(fraction, status) {
  const share = Math.floor(100 * Math.min(1, fraction ?? 0));
  const attributes = { class: status, role: "progressbar", "aria-label": "Progress", "aria-valuenow": share };
  return h("span.bar", attributes, h("span", { style: { width: `${share}%` } }));
}

/** What a run with no step at work waits for. */
export function waitingNote({ message, since }) {
  const time = h("time", { datetime: since, title: fullTime(since) }, `${clockTime(since)} (${ago(since)})`);
  return h("span.waiting", message, " Since ", time, ".");
}

/** A dotted key that wraps at its dots. */
const breakable = (key) => key.split(/(?<=\.)/).map((part) => [part, h("wbr")]);

export function facts(pairs) {
  return h(
    "dl.facts",
    pairs.map(([name, value]) => h("div", { key: name }, h("dt", breakable(name)), h("dd", value))),
  );
}

/** A drop-down list bound to a parameter of the URL. */
export function paramSelect(name, label, choices, alsoChange = {}) {
  const value = param(name);
  const all = choices.some(([choice]) => choice === value) ? choices : [...choices, [value, value]];
  return h(
    "select",
    { key: name, "aria-label": label, onchange: (event) => adjust({ ...alsoChange, [name]: event.target.value }) },
    all.map(([choice, words]) => h("option", { value: choice, selected: choice === value }, words)),
  );
}

/** A checkbox bound to a parameter of the URL, which is `on` or `off`. */
export function paramTick(name, label, on, off = "") {
  const onchange = (event) => adjust({ [name]: event.target.checked ? on : off });
  return h("label.tick", { key: name }, h("input", { type: "checkbox", checked: param(name) === on, onchange }), label);
}

/** A checkbox that adds a run to those to compare. */
export function pickTick(id, picked) {
  const others = () => listParam("pick").filter((other) => other !== id);
  const onchange = (event) => adjust({ pick: [...others(), ...(event.target.checked ? [id] : [])].join(",") });
  return h("input", { type: "checkbox", "aria-label": `Select ${id}`, checked: picked.includes(id), onchange });
}

export function pickBar(picked) {
  if (!picked.length) return null;
  return h(
    "div.picked",
    h("span", `${count(picked.length)} selected`),
    h("button", { onclick: () => adjust({ pick: "" }) }, "Clear"),
    h("a.button.primary", { href: linkTo("compare", { runs: picked.join(",") }) }, "Compare"),
  );
}

export function pager(page, size, total, name = "page") {
  if (total <= size) return null;
  const turn = (words, to, possible) => {
    const onclick = ({ currentTarget: button }) => {
      if (!possible) return;
      adjust({ [name]: to > 1 && to });
      const rows = button.parentElement.previousElementSibling;
      if (rows.getBoundingClientRect().top < 0) rows.scrollIntoView();
    };
    return h("button", { "aria-disabled": String(!possible), onclick }, words);
  };
  return h(
    "nav.pager",
    { "aria-label": "Pages" },
    h("span.muted", `${count((page - 1) * size + 1)}–${count(Math.min(total, page * size))} of ${count(total)}`),
    turn("Previous", page - 1, page > 1),
    turn("Next", page + 1, page * size < total),
  );
}

export function sortHeader(label, { active, descending, onclick, style }) {
  const direction = active && (descending ? "descending" : "ascending");
  return h("th", { scope: "col", class: style, "aria-sort": direction }, h("button.sort", { onclick }, label));
}

/**
 * A table that sorts and pages `rows` in the browser, keeping its state in the parameters sort, order and page.
 * A column is {label, cell} with any of style, and by (what to sort by) with name (what the URL calls that).
 * If `stacks`, each row is a block of labelled values on a narrow screen.
 */
export function pagedTable({ columns, rows, keyOf, size = 25, stacks, rowAttributes = () => ({}) }) {
  const sorted = columns.find((column) => column.by && column.name === param("sort"));
  const descending = param("order") === "desc";
  const ordered = sorted ? rows.toSorted((a, b) => inOrder(sorted.by(a), sorted.by(b), descending)) : rows;
  const page = Math.min(pageParam("page"), Math.ceil(rows.length / size) || 1);
  const header = (column) => {
    if (!column.by) return h("th", { scope: "col", class: column.style }, column.label);
    const active = column === sorted;
    const onclick = () => adjust({ sort: column.name, order: active && !descending ? "desc" : "", page: "" });
    return sortHeader(column.label, { active, descending, onclick, style: column.style });
  };
  const line = (row) =>
    h(
      "tr",
      { key: keyOf(row), ...rowAttributes(row) },
      columns.map(({ label, style, cell }) => h("td", { class: style, "data-label": label }, cell(row))),
    );
  const lines = ordered.slice((page - 1) * size, page * size).map(line);
  return [
    h(
      "div.scroll",
      h("table", { class: stacks && "stacks" }, h("thead", h("tr", columns.map(header))), h("tbody", lines)),
    ),
    pager(page, size, rows.length),
  ];
}

const COLLATOR = new Intl.Collator(undefined, { numeric: true });

/** Missing values come last in either direction. */
export function inOrder(a, b, descending) {
  if (a == null || b == null) return (a == null) - (b == null);
  const order = typeof a === "number" && typeof b === "number" ? a - b : COLLATOR.compare(String(a), String(b));
  return descending ? -order : order;
}

/** A listener that marks its button as busy while `work` is done, and shows why if that fails. */
export function working(work) {
  return async ({ currentTarget: button }) => {
    if (button.busy) return;
    button.ariaDisabled = button.busy = true;
    try {
      await work(button);
    } catch (error) {
      toastError(error);
    }
    button.ariaDisabled = button.busy = false;
  };
}

export function toast(message) {
  const box = document.querySelector(".toast") ?? document.body.appendChild(h("div.toast", { role: "alert" }));
  patch(box, h("span", message), h("button", { onclick: () => box.remove() }, "Dismiss"));
}

export function toastError({ message, status }) {
  toast(message);
  document.querySelector(".toast").classList.toggle("outage", status === 0);
  if (status === 0) dispatchEvent(new Event("outage"));
}

export const endOutageToast = () => document.querySelector(".toast.outage")?.remove();
