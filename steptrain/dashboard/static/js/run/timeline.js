// What happened to a run: each attempt at a step as a bar over the batches that it trained, and the events between.

import { get, runPath } from "../api.js";
import { followingEnd, h, patch } from "../dom.js";
import { capitalized, clockTime, count, duration, fullTime, plainText, plural, shownStatus } from "../format.js";
import { isLive } from "../poller.js";
import { nothing, working } from "../widgets.js";

const MOMENTS = {
  start: "Started",
  retry: "Retry",
  pause: "Paused",
  resume: "Resumed",
  cancel: "Cancelled",
  complete: "Completed",
  fail: "Failed",
};
const OUTCOMES = { running: "at work", stopped: "stopped", failed: "failed", lost: "its process died" };
const CHECKS = { verified: "resume verified", broken: "did not resume exactly" };

export class Timeline {
  #summary = h("p.muted");
  #list = h("div.events", { tabindex: 0, role: "group", "aria-label": "Events" });
  #events = new Map();
  #latest = null;
  #earlier = null;
  element = h(
    "section.card",
    { "aria-label": "Timeline" },
    h("header", h("h2", "Timeline"), this.#summary),
    this.#list,
  );

  async update(run) {
    const answer = await get(runPath(run.id, "timeline"), { cursor: this.#latest?.cursor });
    if (!this.#latest) this.#earlier = answer.earlier;
    this.#latest = answer;
    // Every response includes the running attempt. One that found nothing to train ends without a record.
    for (const { id, outcome } of this.#events.values()) if (outcome === "running") this.#events.delete(id);
    this.#merge(answer.events);
  }

  get atWork() {
    return this.#latest.events.some(({ outcome }) => outcome === "running");
  }

  draw(run) {
    const { retries, repeated_batches: repeated } = this.#latest;
    const events = [...this.#events.values()].sort((a, b) => (a.at > b.at) - (a.at < b.at));
    const span = events.reduce((most, event) => Math.max(most, event.to_batch ?? 0), 1);
    const showEarlier = working(async () => {
      const answer = await get(runPath(run.id, "timeline"), { before: this.#earlier });
      this.#earlier = answer.earlier;
      this.#merge(answer.events);
      this.draw(run);
    });
    patch(this.#summary, `${plural(retries, "retry", "retries")} · ${plural(repeated, "batch", "batches")} repeated`);
    followingEnd(this.#list, () =>
      patch(
        this.#list,
        this.#earlier && h("button.earlier", { onclick: showEarlier }, "Show earlier events"),
        h(
          "ol",
          events.map((event) => (event.outcome ? attemptRow(event, span) : momentRow(event, run))),
        ),
        !events.length && nothing(isLive(run.status) ? "Waiting for the first step." : "No events were recorded."),
      ),
    );
  }

  #merge(events) {
    for (const event of events) this.#events.set(event.id, event);
  }
}

const eventTime = ({ at }) => h("time.muted", { datetime: at, title: fullTime(at) }, clockTime(at));

function momentRow(event, run) {
  const kind = event.kind === "complete" && shownStatus(run) === "stopped" ? "stopped" : event.kind;
  return h(
    "li.moment",
    { key: event.id, class: kind },
    eventTime(event),
    h("b", MOMENTS[kind] ?? capitalized(kind)),
    h("span.words.muted", plainText(event.message ?? "")),
  );
}

function batchRange(from, to) {
  if (to <= from) return `from batch ${count(from)}`;
  return to === from + 1 ? `batch ${count(to)}` : `batches ${count(from + 1)}–${count(to)}`;
}

function attemptRow(event, span) {
  const { from_batch: from, repeated_batches: repeated, outcome } = event;
  const to = event.to_batch ?? from;
  const piece = (style, start, length) =>
    h("span", { class: style, style: { left: `${(100 * start) / span}%`, width: `${(100 * length) / span}%` } });
  const remarks = [
    from != null && batchRange(from, to),
    event.until && duration(Math.max(0, new Date(event.until) - new Date(event.at)) / 1000),
    repeated > 0 && h("mark", `${count(repeated)} repeated`),
    OUTCOMES[outcome] && !(outcome === "stopped" && event.breakpoint) && h("em", OUTCOMES[outcome]),
    event.breakpoint && h("mark", `breakpoint: ${event.breakpoint}`),
    event.exactness && h(`span.check.${event.exactness}`, CHECKS[event.exactness]),
    plainText(event.message ?? ""),
  ].filter(Boolean);
  return h(
    "li.attempt",
    { key: event.id, class: outcome },
    eventTime(event),
    h("b", event.kind === "step" ? `Step ${event.step ?? ""}` : capitalized(event.kind)),
    from != null &&
      h(
        "span.track",
        { "aria-hidden": "true" },
        piece("trained", from, to - from),
        repeated > 0 && piece("repeated", from, repeated),
      ),
    h(
      "span.words.muted",
      remarks.map((remark, index) => [index > 0 && " · ", remark]),
    ),
  );
}
