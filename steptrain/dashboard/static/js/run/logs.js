// A run's log: the newest lines first loaded, then only those that follow.

import { get, runPath } from "../api.js";
import { followingEnd, h, patch } from "../dom.js";
import { clockTime, fullTime, plainText } from "../format.js";
import { param } from "../place.js";
import { nothing, paramSelect, working } from "../widgets.js";

// If the page falls further behind than this, it reloads the end of the log.
const MOST_CATCH_UP_CALLS = 5;
// Both are more than one page holds, so that the end is not reloaded at every poll.
const MOST_LINES = 20_000;
const MOST_CHARACTERS = 10_000_000;
const LEVELS = [
  ["", "All lines"],
  ["problems", "Warnings and errors"],
  ["output", "Your code's output"],
];

export function logsTab() {
  const [tools, top, lines] = [h("div"), h("div"), h("div.lines")];
  const box = h("div.log", { tabindex: 0, role: "group", "aria-label": "Log lines" }, top, lines);
  let cursor = null;
  let earlier = null;
  let characters = 0;

  const hasRoom = () => lines.childElementCount < MOST_LINES && characters < MOST_CHARACTERS;

  async function load(run) {
    const path = runPath(run.id, "logs");
    for (let calls = 0; cursor !== null && calls < MOST_CATCH_UP_CALLS && hasRoom(); calls++) {
      const answer = await get(path, { cursor });
      cursor = answer.cursor;
      characters += lengthOf(answer.logs);
      followingEnd(box, () => lines.append(...answer.logs.map(logLine)));
      if (!answer.more) return;
    }
    const answer = await get(path, { before: "end" });
    ({ cursor, earlier } = answer);
    characters = lengthOf(answer.logs);
    followingEnd(box, () => lines.replaceChildren(...answer.logs.map(logLine)));
  }

  function draw(run) {
    const showEarlier = working(async () => {
      const answer = await get(runPath(run.id, "logs"), { before: earlier });
      const fromEnd = box.scrollHeight - box.scrollTop;
      earlier = answer.earlier;
      lines.prepend(...answer.logs.map(logLine));
      draw(run);
      box.scrollTop = box.scrollHeight - fromEnd;
    });
    patch(tools, paramSelect("level", "Level", LEVELS));
    followingEnd(box, () => {
      lines.dataset.level = param("level");
      const any = [...lines.children].some((line) => line.checkVisibility());
      patch(
        top,
        earlier && h("button.earlier", { onclick: showEarlier }, "Show earlier lines"),
        !any && nothing("No lines to show."),
      );
    });
  }

  return { element: h("section.card", { "aria-label": "Logs" }, h("header", h("h2", "Logs"), tools), box), load, draw };
}

const lengthOf = (logs) => logs.reduce((total, { message }) => total + message.length, 0);

function logLine({ time, level, message }) {
  const label = (level === "warning" || level === "error") && h("b", `${level}: `);
  return h(
    "div",
    { class: level },
    h("time", { datetime: time, title: fullTime(time) }, clockTime(time)),
    h("span", label, plainText(message)),
  );
}
