// Calls to the HTTP API, and the key that they may need.

import { ask, FieldError } from "./forms.js";

const KEY_ITEM = "steptrain.key";
let keyQuestion = null;

export class ApiError extends Error {
  constructor(status, message, field) {
    super(message);
    this.status = status;
    this.field = field;
  }
}

export const savedKey = () => sessionStorage.getItem(KEY_ITEM) ?? localStorage.getItem(KEY_ITEM);

export function forgetKey() {
  sessionStorage.removeItem(KEY_ITEM);
  localStorage.removeItem(KEY_ITEM);
}

export async function get(path, query) {
  return (await request("GET", path, { query })).json();
}

/** Resolves to null if it does not exist. */
export async function getIfAny(path, query) {
  try {
    return await get(path, query);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

export async function post(path, body = {}, options = {}) {
  return (await request("POST", path, { ...options, body })).json();
}

export const runPath = (id, part) => `runs/${encodeURIComponent(id)}${part ? `/${part}` : ""}`;

export async function request(method, path, options = {}) {
  for (;;) {
    const key = savedKey();
    const response = await sendWith(key, method, path, options);
    if (response.ok) return response;
    if (response.status !== 401) throw await errorOf(response);
    if (savedKey() !== key) continue;
    // Calls that are refused at the same time share one prompt for the key.
    keyQuestion ??= askForKey(key !== null).finally(() => (keyQuestion = null));
    if (!(await keyQuestion)) throw new ApiError(401, "This host needs a key.");
  }
}

async function sendWith(key, method, path, { query = {}, body, headers = {} }) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  try {
    return await fetch(`/api/${path}${search.size ? "?" : ""}${search}`, {
      method,
      headers: {
        ...headers,
        ...(key && { "x-functions-key": key }),
        ...(body && { "Content-Type": "application/json" }),
      },
      body: body && JSON.stringify(body),
      redirect: "error", // a redirect would take the key with it
    });
  } catch {
    throw new ApiError(0, "The host does not answer. If it is the embedded host, start it with: steptrain serve");
  }
}

async function errorOf(response) {
  const { message, field } = (await response.json().catch(() => null))?.error ?? {};
  return new ApiError(response.status, message ?? `The host answered with status ${response.status}.`, field);
}

function askForKey(refused) {
  return ask({
    title: "This host needs a key",
    text: `${refused ? "The saved key was refused. " : ""}On Azure, use a host key: in the portal, under App keys.`,
    fields: [
      { name: "key", label: "Key", type: "password", wide: true },
      { name: "remember", label: "Remember it in this browser", type: "checkbox" },
    ],
    action: "Continue",
    async submit({ key, remember }) {
      if (!/^[ -~]+$/.test(key)) throw new FieldError("key", "must be one or more ASCII characters");
      const response = await sendWith(key, "GET", "runs", { query: { limit: 1 } });
      if (response.status === 401) throw new FieldError("key", "The host refused this key.");
      forgetKey();
      (remember ? localStorage : sessionStorage).setItem(KEY_ITEM, key);
      document.getElementById("forget-key").hidden = false;
    },
  });
}
