// Calls to the HTTP API, and the key that they may need.

import { ask, FieldError } from "./forms.js";

const KEY_ITEM = "steptrain.key";
// A read may be repeated at no harm. A write is given as long as Azure lets a request take.
const PATIENCE_MS = { read: 30_000, long: 240_000 };
const otherTabs = new BroadcastChannel(KEY_ITEM);
const readsUnderWay = new Set();
let keyQuestion = null;

class ApiError extends Error {
  constructor(status, message, field) {
    super(message);
    this.status = status;
    this.field = field;
  }
}

export const savedKey = () => sessionStorage.getItem(KEY_ITEM) ?? localStorage.getItem(KEY_ITEM);

function clearKey() {
  sessionStorage.removeItem(KEY_ITEM);
  localStorage.removeItem(KEY_ITEM);
}

/** Forget the key in every tab, each of which has a session storage of its own, and take their data off the screen. */
export function forgetKey() {
  otherTabs.postMessage("forget");
  startWithoutKey();
}

function startWithoutKey() {
  clearKey();
  location.reload();
}

otherTabs.onmessage = startWithoutKey;

export async function get(path, query) {
  return (await request("GET", path, { query, brief: true })).json();
}

/** True if a call of `get` is waiting for the host. */
export const isReading = () => readsUnderWay.size > 0;

/** Fail the calls of `get` that are waiting for the host. */
export function giveUpReading() {
  for (const call of readsUnderWay) call.abort();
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

export const isRunId = (text) => /^[A-Za-z0-9][\w-]{0,99}$/.test(text);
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

async function sendWith(key, method, path, { query = {}, body, headers = {}, brief }) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  const call = new AbortController();
  const timer = setTimeout(() => call.abort(), brief ? PATIENCE_MS.read : PATIENCE_MS.long);
  if (brief) readsUnderWay.add(call);
  try {
    const response = await fetch(`/api/${path}${search.size ? "?" : ""}${search}`, {
      method,
      headers: {
        ...headers,
        ...(key && { "x-functions-key": key }),
        ...(body && { "Content-Type": "application/json" }),
      },
      body: body && JSON.stringify(body),
      redirect: "error", // a redirect would take the key with it
      signal: call.signal,
    });
    if (brief) await response.clone().arrayBuffer(); // an answer may also hang after its headers
    return response;
  } catch {
    const remedy = call.signal.aborted ? " in time." : ". If it is the embedded host, start it with: steptrain serve";
    throw new ApiError(0, `The host does not answer${remedy}`);
  } finally {
    clearTimeout(timer);
    readsUnderWay.delete(call);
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
      clearKey();
      (remember ? localStorage : sessionStorage).setItem(KEY_ITEM, key);
      document.getElementById("forget-key").hidden = false;
    },
  });
}
