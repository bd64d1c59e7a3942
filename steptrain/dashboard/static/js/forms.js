// Modal dialogs with a form, whose errors are shown at their fields.

import { h, patch } from "./dom.js";
import { toastError } from "./widgets.js";

let fieldsMade = 0;

export class FieldError extends Error {
  constructor(field, message) {
    super(`${field}: ${message}`);
  }
}

/**
 * Show a form, and call `submit` with the fields' values until it succeeds. Resolves to whether it did.
 *
 * Once it is sent it cannot be cancelled, since the host may act on it.
 *
 * A field is {name, label} with any of value, placeholder, hint, type, choices, suggestions, rows and wide. `fieldFor`
 * maps the key in a server error to the field that shows it.
 */
export function ask({ title, text, fields = [], action, danger, dismiss = "Cancel", submit, fieldFor = (key) => key }) {
  const rows = new Map(fields.map((field) => [field.name, fieldRow(field)]));
  const general = h("p.field-error", { role: "alert" });
  const waiting = h("p.hint", { hidden: true }, "Sent. It can no longer be cancelled. Waiting for the host…");
  const confirm = h("button", { type: "submit", class: danger ? "danger" : "primary" }, action);
  const close = h("button", { type: "button", autofocus: !fields.length, onclick: () => dialog.close() }, dismiss);
  const form = h(
    "form",
    { novalidate: true, onsubmit: send },
    h("h2", title),
    text && h("p.muted", text),
    h(
      "div.fields",
      [...rows.values()].map((row) => row.element),
    ),
    general,
    waiting,
    h("div.buttons", close, confirm),
  );
  // A handler that returns false prevents the default, which here is that Escape closes the dialog.
  const dialog = h("dialog", { "aria-label": title, oncancel: () => !busy }, form);
  let busy = false;

  function setBusy(value) {
    busy = confirm.ariaDisabled = close.disabled = value;
    waiting.hidden = !value;
  }

  async function send(event) {
    event.preventDefault();
    if (busy) return;
    const values = Object.fromEntries([...rows].map(([name, row]) => [name, row.value()]));
    setBusy(true);
    showProblems("", values);
    try {
      await submit(values);
      dialog.close("done");
    } catch (error) {
      if (dialog.open) showProblems(error.message, values, error.field);
      else toastError(error); // a second Escape closes any dialog
    }
    setBusy(false);
  }

  function showProblems(message, values, field) {
    const rowOf = (line) => rows.get(fieldFor(line.match(/^([^\s:]+): /)?.[1], values)) ?? rows.get(field);
    const problems = Map.groupBy(message.split("\n").filter(Boolean), rowOf);
    for (const row of rows.values()) row.complain(problems.get(row) ?? []);
    patch(general, (problems.get(undefined) ?? []).join("\n"));
    form.querySelector("[aria-invalid=true]")?.focus();
  }

  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "done");
    };
  });
}

function fieldRow({ name, label, value = "", placeholder, hint, type, choices, suggestions, rows, wide }) {
  const id = `field-${++fieldsMade}`;
  const common = { id, "aria-describedby": `${id}-error ${id}-hint`, placeholder, spellcheck: "false" };
  let input;
  if (choices)
    input = h(
      "select",
      common,
      choices.map(([choice, words]) => h("option", { value: choice }, words)),
    );
  else if (rows) input = h("textarea", { ...common, rows });
  else input = h("input", { ...common, type, autocomplete: "off", list: suggestions && `${id}-list` });
  if (value) input.value = value;
  const error = h("p.field-error", { id: `${id}-error` });
  return {
    element: h(
      "div.field",
      { class: type === "checkbox" ? "tick" : (wide || rows) && "wide" },
      h("label", { for: id }, label),
      input,
      suggestions &&
        h(
          "datalist",
          { id: `${id}-list` },
          suggestions.map((word) => h("option", { value: word })),
        ),
      error,
      hint && h("p.hint", { id: `${id}-hint` }, hint),
    ),
    value: () => (type === "checkbox" ? input.checked : input.value.trim()),
    complain(lines) {
      input.ariaInvalid = lines.length > 0;
      patch(error, lines.map((line) => (line.startsWith(`${name}: `) ? line.slice(name.length + 2) : line)).join("\n"));
    },
  };
}
