// Downloads go through fetch, because a link cannot carry the key in a header.

import { request, runPath } from "../api.js";
import { h } from "../dom.js";

const LARGEST_CHECKED_BYTES = 2 ** 30; // the browser hashes only what is in one buffer

export function saveFile(name, blob) {
  const url = URL.createObjectURL(blob);
  h("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

export async function downloadMetrics(id) {
  saveFile(`${id}-metrics.csv`, await (await request("GET", runPath(id, "metrics.csv"))).blob());
}

export async function loggedBlob(id, file) {
  return (await request("GET", runPath(id, `files/${file.sha256}`))).blob();
}

export async function downloadCheckpoint(id, checkpoint, onProgress) {
  const path = runPath(id, `checkpoints/${encodeURIComponent(checkpoint)}`);
  const { model } = await (await request("GET", path)).json(); // with frozen weights, the host hashes for long
  const pieces = [];
  for (let offset = 0; offset < model.size; offset += pieces.at(-1).size) {
    onProgress(offset / model.size);
    pieces.push(await (await request("GET", `${path}/model`, { query: { offset } })).blob());
    if (!pieces.at(-1).size) throw new Error(`Checkpoint ${checkpoint} came incomplete. Try again.`);
  }
  const file = new Blob(pieces, { type: "application/octet-stream" });
  // Browsers offer hashing only over HTTPS and on loopback.
  if (crypto.subtle && file.size <= LARGEST_CHECKED_BYTES && (await sha256(file)) !== model.sha256) {
    throw new Error(`Checkpoint ${checkpoint} does not match its hash, so it was not saved. Try an earlier one.`);
  }
  saveFile(`${id}-${checkpoint}.safetensors`, file);
}

async function sha256(blob) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", await blob.arrayBuffer()));
  return [...digest].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}
