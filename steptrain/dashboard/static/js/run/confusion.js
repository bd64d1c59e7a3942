// The confusion matrix: a table of numbers for few classes, and a picture with one pixel per cell for many.

import { h, patch } from "../dom.js";
import { count, percent, plural } from "../format.js";
import { card } from "../widgets.js";

const MOST_TABLED_CLASSES = 20;
// Beyond this many, neighbouring classes share a pixel, so that none falls between the pixels of the screen.
const MOST_PIXELS = 250;

export function confusionMatrix({ split, per_class: classes, confusions }) {
  const draw = classes.length <= MOST_TABLED_CLASSES ? matrixTable : matrixPicture;
  const caption = `True classes down, predicted ones across, on the ${split} data.`;
  return card("Confusion matrix", draw(classes, confusions), h("p.hint", caption));
}

function cellWords(classes, truth, guess, samples) {
  const share = classes[truth].samples ? ` (${percent(samples / classes[truth].samples, 1)})` : "";
  return `${classes[truth].label} predicted as ${classes[guess].label}: ${plural(samples, "sample")}${share}`;
}

function matrixTable(classes, confusions) {
  const rows = classes.map(() => classes.map(() => 0));
  for (const [truth, guess, samples] of confusions) rows[truth][guess] = samples;
  const cell = (samples, truth, guess) => {
    // The root makes rare mistakes visible.
    const style = { "--shade": `${samples ? 55 * Math.sqrt(samples / classes[truth].samples) : 0}%` };
    const title = cellWords(classes, truth, guess, samples);
    return h(
      "td",
      { class: truth === guess ? "hit" : "miss", style, title },
      samples ? count(samples) : h("span.muted", "·"),
    );
  };
  const name = ({ label }, scope) => h("th", { scope, title: label }, h("span", label));
  const upright = classes.some(({ label }) => String(label).length > 4);
  return h(
    "div.scroll",
    h(
      "table.matrix",
      h(
        "thead",
        { class: upright && "upright" },
        h(
          "tr",
          h("td"),
          classes.map((each) => name(each, "col")),
        ),
      ),
      h(
        "tbody",
        rows.map((row, truth) =>
          h(
            "tr",
            name(classes[truth], "row"),
            row.map((samples, guess) => cell(samples, truth, guess)),
          ),
        ),
      ),
    ),
  );
}

function matrixPicture(classes, confusions) {
  const classesAPixel = Math.ceil(classes.length / MOST_PIXELS);
  const side = Math.ceil(classes.length / classesAPixel);
  const share = ([truth, , samples]) => samples / classes[truth].samples;
  const pixels = new Map();
  for (const pair of confusions) {
    const place = Math.floor(pair[0] / classesAPixel) * side + Math.floor(pair[1] / classesAPixel);
    if (!pixels.has(place) || share(pair) > share(pixels.get(place))) pixels.set(place, pair);
  }
  const image = new ImageData(side, side);
  for (const [place, pair] of pixels) {
    image.data.set(
      [...(pair[0] === pair[1] ? [59, 130, 246] : [229, 72, 77]), 50 + 205 * Math.sqrt(share(pair))],
      4 * place,
    );
  }
  const prompt = `${count(classes.length)} classes. Point at a cell to read it.`;
  const readout = h("p.readout", prompt);
  const canvas = h("canvas.matrix", {
    width: side,
    height: side,
    role: "img",
    "aria-label": `Confusion matrix of ${count(classes.length)} classes. The tables beside it give its numbers.`,
    onpointermove({ offsetX, offsetY }) {
      const index = (offset) => Math.max(0, Math.min(side - 1, Math.floor((side * offset) / canvas.clientWidth)));
      const pair = pixels.get(index(offsetY) * side + index(offsetX));
      patch(readout, pair ? cellWords(classes, ...pair) : prompt);
    },
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return [canvas, readout];
}
