// A run's curves, kept up to date with only what is new, and a grid of charts to show them in.

import { get, runPath } from "./api.js";
import { LineChart } from "./chart.js";
import { h } from "./dom.js";
import { capitalized } from "./format.js";
import { param } from "./place.js";

const POINTS_A_CURVE = 600;

export class Curves {
  #committed = new Map();
  #live = new Map();
  #cursor = 0;
  #standing = null;
  #createdAt = null;
  /** Says so if some points are lost. */
  warnings = [];

  /** Fetch new points, only if the run has made progress. */
  async update(run) {
    const { batches_done: batch, step, loss } = run.progress;
    const standing = JSON.stringify([run.created_at, run.status, batch, step, run.steps.length]);
    if (standing === this.#standing) return;
    // A curve that has grown while it was watched is downsampled again.
    const overgrown = [...this.#committed.values()].some((points) => points.length > 4 * POINTS_A_CURVE);
    const isAnotherRun = run.created_at !== this.#createdAt; // which has taken the id
    const cursor = overgrown || isAnotherRun ? 0 : this.#cursor;
    const answer = await get(runPath(run.id, "curves"), { cursor, points: POINTS_A_CURVE });
    if (answer.reset || !cursor) this.#committed.clear();
    for (const [name, points] of Object.entries(answer.curves)) {
      this.#committed.set(name, [...(this.#committed.get(name) ?? []), ...points]);
    }
    this.#live = new Map(Object.entries(answer.live));
    // Before batch 50 and the first epoch's end, the run's progress has the only loss there is.
    // A search counts the batches of all its trials, but has its winner's loss.
    const lossAt = run.spec.search ? run.trials?.find(({ id }) => id === run.result?.best_trial)?.batches : batch;
    if (loss != null && lossAt != null && !this.points("loss").length && !this.points("epoch_loss").length)
      this.#live.set("epoch_loss", [[lossAt, loss]]);
    this.#cursor = answer.cursor;
    this.#createdAt = run.created_at;
    if (answer.reset || !cursor || answer.warnings.length) this.warnings = answer.warnings;
    this.#standing = standing;
  }

  get names() {
    return [...new Set([...this.#committed.keys(), ...this.#live.keys()])].filter((name) => this.points(name).length);
  }

  points(name) {
    const committed = this.#committed.get(name) ?? [];
    const last = committed.at(-1)?.[0] ?? -1;
    return [...committed, ...(this.#live.get(name) ?? []).filter(([batch]) => batch > last)];
  }
}

export function curveTitle(name) {
  const known = new Map([
    ["loss", "Training loss"],
    ["epoch_loss", "Loss by epoch"],
    ["lr", "Learning rate"],
  ]);
  const [group, own] = curveParts(name);
  return known.get(name) ?? (group === "epoch_logged" ? `Logged ${own} by epoch` : capitalized(`${group} ${own}`));
}

/** Split `validation.f1` at its first dot. What follows is the user's name, and may be any text. */
export const curveParts = (name) => name.match(/^([^.]*)\.?(.*)$/s).slice(1);

export class ChartGrid {
  element = h("div.charts");
  #charts = new Map();

  /** Each of `wanted` is {name, title, series}. The log scale is for losses, which alone span powers of ten. */
  show(wanted, options = {}) {
    const names = wanted.map(({ name }) => name);
    if (JSON.stringify(names) !== JSON.stringify([...this.#charts.keys()])) {
      this.#charts = new Map(
        wanted.map(({ name, title }) => [name, this.#charts.get(name) ?? new LineChart(title, name)]),
      );
      this.element.replaceChildren(...[...this.#charts.values()].map((chart) => chart.element));
    }
    for (const { name, series } of wanted) {
      this.#charts.get(name).show(series, { ...options, log: param("scale") === "log" && name.endsWith("loss") });
    }
  }
}
