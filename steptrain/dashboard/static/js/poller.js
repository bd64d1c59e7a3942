// Polls while something is live, with backoff, and never in a hidden tab. On Azure each call is billed.

const FIRST_WAIT_MS = 1000;
const LONGEST_WAIT_MS = { changing: 5000, unchanged: 30_000 };

export const isLive = (status) => status === "pending" || status === "running";

export class Poller {
  #refresh;
  #timer = null;
  #waitMs = FIRST_WAIT_MS;
  #busy = false;
  #again = false;
  #stopped = false;

  /** `refresh` resolves to {live, changed}. It is never called while an earlier call is under way. */
  constructor(refresh) {
    this.#refresh = refresh;
  }

  /** Refresh at once, such as after an action by the user. */
  now() {
    this.#waitMs = FIRST_WAIT_MS;
    if (this.#busy) this.#again = true;
    else this.#poll();
  }

  /** Refresh when the user returns, since a stopped run may have been resumed from elsewhere. */
  wake() {
    if (!this.#busy && this.#timer === null) this.now();
  }

  sleep() {
    clearTimeout(this.#timer);
    this.#timer = null;
  }

  stop() {
    this.#stopped = true;
    this.sleep();
  }

  async #poll() {
    this.sleep();
    this.#busy = true;
    const { live, changed } = await this.#refresh();
    this.#busy = false;
    if (this.#stopped) return;
    if (this.#again) {
      this.#again = false;
      this.#poll();
    } else if (live && !document.hidden) {
      if (changed) this.#waitMs = Math.min(this.#waitMs, LONGEST_WAIT_MS.changing);
      this.#timer = setTimeout(() => this.#poll(), this.#waitMs);
      this.#waitMs = Math.min(this.#waitMs * (changed ? 1.1 : 1.4), LONGEST_WAIT_MS.unchanged);
    }
  }
}

/** Return a function that says whether its argument differs from the one before. */
export function changeDetector() {
  let last;
  return (value) => {
    const before = last;
    last = JSON.stringify(value);
    return last !== before;
  };
}
