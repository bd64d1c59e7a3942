// The form that starts a run, and the JSON field that it shares with the forms that change one.

import { post } from "./api.js";
import { flattened, isMapping } from "./format.js";
import { ask, FieldError } from "./forms.js";
import { runLink } from "./place.js";

const OWNER_ITEM = "steptrain.owner";

const SPEC_FIELDS = [
  { name: "name", label: "Name", placeholder: "from model and data", wide: true },
  {
    name: "model.name",
    label: "Model",
    placeholder: "cnn",
    suggestions: ["cnn", "mlp", "lenet5", "cifar_net", "resnet18"],
  },
  {
    name: "data.source",
    label: "Data",
    value: "mnist-sample",
    suggestions: ["mnist-sample", "mnist", "fashion-mnist", "cifar10"],
  },
  { name: "epochs", label: "Epochs", placeholder: "5", numeric: true },
  { name: "batch_size", label: "Batch size", placeholder: "64", numeric: true },
  { name: "optimizer.lr", label: "Learning rate", placeholder: "0.001", numeric: true },
  { name: "data.validation", label: "Validation share", placeholder: "such as 0.1", numeric: true },
];

/** Anything but a number stays text, so that the server reports the error. */
export const numberOrText = (text) => (text !== "" && Number.isFinite(Number(text)) ? Number(text) : text);

export function parsedJson(text) {
  let value;
  try {
    value = JSON.parse(text || "{}");
  } catch (error) {
    throw new FieldError("json", `This is not JSON. ${error.message}`);
  }
  if (!isMapping(value)) throw new FieldError("json", 'must be an object, such as {"seed": 1}');
  return value;
}

export function ownerHeader(owner = localStorage.getItem(OWNER_ITEM)) {
  return owner ? { "x-steptrain-owner": encodeURIComponent(owner.toWellFormed()) } : {};
}

export function askToStart() {
  // Chosen here, so that sending the form again after a lost answer cannot start a second run.
  const spareId = [...crypto.getRandomValues(new Uint8Array(6))].map((n) => n.toString(16).padStart(2, "0")).join("");
  return ask({
    title: "New run",
    text: "Empty fields take their defaults. For your own code or data, use the command line, which uploads them.",
    fields: [
      ...SPEC_FIELDS,
      { name: "id", label: "Id", placeholder: spareId },
      { name: "owner", label: "Owner", value: localStorage.getItem(OWNER_ITEM) ?? "" },
      {
        name: "json",
        label: "More spec keys, as JSON",
        rows: 3,
        placeholder: '{"schedule": "cosine", "tags": {"team": "vision"}}',
        hint: "These win over the fields above.",
      },
    ],
    action: "Start",
    fieldFor: startFieldFor,
    async submit(values) {
      const options = { query: { id: values.id || spareId }, headers: ownerHeader(values.owner) };
      const { id } = await post("runs", specOf(values), options);
      localStorage.setItem(OWNER_ITEM, values.owner);
      location.hash = runLink(id);
    },
  });
}

function specOf(values) {
  const spec = parsedJson(values.json);
  for (const { name, numeric } of SPEC_FIELDS.filter((field) => values[field.name] !== "")) {
    const value = numeric ? numberOrText(values[name]) : values[name];
    const [section, key] = name.split(".");
    if (!key) {
      if (!(section in spec)) spec[section] = value;
      continue;
    }
    // "model": "mlp" is short for {"name": "mlp"}.
    if (typeof spec[section] === "string") spec[section] = { [section === "data" ? "source" : "name"]: spec[section] };
    spec[section] ??= {};
    if (isMapping(spec[section]) && !(key in spec[section])) spec[section][key] = value;
  }
  return spec;
}

function startFieldFor(key, values) {
  if (key === undefined || key === "id" || key === "json") return key;
  const covers = (outer, inner) => `${inner}.`.startsWith(`${outer}.`);
  const inJson = [...flattened(parsedJson(values.json)).keys()].some((given) => covers(given, key) || given === key);
  const field = SPEC_FIELDS.find(({ name }) => covers(key, name));
  return field && !inJson ? field.name : values.json ? "json" : undefined;
}
