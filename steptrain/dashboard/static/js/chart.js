// Curves over batches, drawn by uPlot. It is loaded only once a page has a chart.

import { h, patch } from "./dom.js";
import { compact, count, decimal, isAccuracy, metricValue } from "./format.js";

const CHART_HEIGHT = 230;
const AXIS_FONT = "12px system-ui, sans-serif";
const MOST_IN_TOOLTIP = 12;
const MOST_MARKED_POINTS = 30;
const SERIES_COLOURS = 8;
let uPlot = null;

export async function loadCharts() {
  try {
    uPlot ??= (await import(document.documentElement.dataset.charts)).default;
  } catch {
    throw Object.assign(new Error("The chart library could not be loaded. Reload the page."), { status: 404 });
  }
}

/** The colour and dash of the nth of several curves. */
export function seriesStyle(index) {
  return {
    colour: `--series-${(index % SERIES_COLOURS) + 1}`,
    dash: [[], [6, 4], [2, 3]][Math.floor(index / SERIES_COLOURS) % 3],
  };
}

export function swatch({ colour, dash }) {
  return h("span.swatch", { class: dash?.length > 0 && "dashed", style: { color: `var(${colour})` } });
}

/** Resolve a CSS colour through an element, because a canvas supports neither variables nor light-dark(). */
export function resolvedColour(variable) {
  const probe = document.body.appendChild(h("span", { style: { color: `var(${variable})` } }));
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

addEventListener("themechange", () => {
  for (const each of document.querySelectorAll(".chart")) each.chart.redraw();
});

export class LineChart {
  #plot = null;
  #shape = null;
  #series = [];
  #options = {};
  #zoomed = false;
  #area = h("div.plot", { role: "img" });
  #legend = h("div.legend");
  #tooltip = h("div.tooltip", { hidden: true });

  constructor(title, metric = "") {
    this.title = title;
    this.metric = metric;
    this.element = h(
      "section.card.chart",
      { "aria-label": title },
      h("header", h("h2", title), this.#legend),
      this.#area,
    );
    this.element.chart = this;
    this.#area.addEventListener("dblclick", () => (this.#zoomed = false), { capture: true }); // before uPlot rescales
    new ResizeObserver(([{ contentRect }]) => {
      const width = Math.floor(contentRect.width);
      if (width && this.#plot && width !== this.#plot.width) this.#plot.setSize({ width, height: this.#plot.height });
    }).observe(this.#area);
  }

  /**
   * A series is {label, points, colour} with any of dash, width and end ("stop" or "dot": a mark on its last point).
   * The options are log, height, legend (entries to show in place of one for each series), and named (to give even a
   * single series its entry).
   */
  show(series, options = {}) {
    const drawable = ([, value]) => value != null && (!options.log || value > 0);
    this.#series = series
      .map((each) => ({ ...each, points: each.points.filter(drawable) }))
      .filter((each) => each.points.length);
    this.#options = options;
    const legend = options.legend ?? (options.named || this.#series.length > 1 ? this.#series : []);
    patch(
      this.#legend,
      legend.map((each) => h("span", swatch(each), each.label)),
    );
    this.#area.ariaLabel = this.#description();
    // A new colour means that the theme changed while the chart was in a closed tab.
    const shape = JSON.stringify([
      options.log,
      resolvedColour("--grid"),
      this.#series.map(({ label, colour, width }) => [label, colour, width]),
    ]);
    if (shape !== this.#shape) this.redraw();
    else if (this.#plot) this.#update();
    this.#shape = shape;
  }

  redraw() {
    this.#plot?.destroy();
    this.#plot = null;
    this.#zoomed = false;
    this.#area.replaceChildren();
    if (!this.#series.length) return void this.#area.append(h("p.nothing", "No points yet."));
    this.#plot = new uPlot(this.#settings(), this.#aligned(), this.#area);
    this.#area.querySelector(".u-over").append(this.#tooltip);
  }

  #update() {
    const { min, max } = this.#plot.scales.x;
    this.#plot.setData(this.#aligned(), !this.#zoomed);
    if (this.#zoomed) this.#plot.setScale("x", { min, max });
  }

  #description() {
    if (this.#series.length > MOST_IN_TOOLTIP) return `${this.title}: ${count(this.#series.length)} curves`;
    const ends = this.#series.map(({ label, points }) => {
      const [batch, value] = points.at(-1);
      return `${label} is ${metricValue(this.metric, value)} at batch ${count(batch)}`;
    });
    return `${this.title}: ${ends.join("; ") || "no points yet"}`;
  }

  /** uPlot takes one column of x for all series. */
  #aligned() {
    const batches = [...new Set(this.#series.flatMap(({ points }) => points.map(([batch]) => batch)))].sort(
      (a, b) => a - b,
    );
    const places = new Map(batches.map((batch, place) => [batch, place]));
    const columns = this.#series.map(({ points }) => {
      const column = new Array(batches.length).fill(null);
      for (const [batch, value] of points) column[places.get(batch)] = value;
      return column;
    });
    return [batches, ...columns];
  }

  #settings() {
    const names = new Set(["--muted", "--grid", ...this.#series.map(({ colour }) => colour)]);
    const colours = Object.fromEntries([...names].map((name) => [name, resolvedColour(name)]));
    const axis = {
      stroke: colours["--muted"],
      font: AXIS_FONT,
      grid: { stroke: colours["--grid"], width: 1 },
      ticks: { show: false },
    };
    const labels = (format) => (_, ticks) => ticks.map((tick) => (tick == null ? "" : format(tick)));
    const wholeSteps = Array.from({ length: 12 }, (_, power) => [1, 2, 5].map((step) => step * 10 ** power)).flat();
    const crowded = this.#series.length > MOST_IN_TOOLTIP;
    const isShare = isAccuracy(this.metric) && this.#series.every(({ points }) => points.every(([, y]) => y <= 1));
    return {
      width: this.#area.clientWidth,
      height: this.#options.height ?? CHART_HEIGHT,
      padding: [10, 18, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false } },
      scales: {
        x: { time: false, range: (_, least, most) => (this.#zoomed ? [least, most] : [0, Math.max(most, 1)]) },
        y: this.#options.log ? { distr: 3, range: logRange } : { range: linearRange(isShare ? 1 : Infinity) },
      },
      axes: [
        {
          ...axis,
          incrs: wholeSteps,
          space: 70,
          size: 26,
          values: labels(compact),
          label: "batch",
          labelSize: 16,
          labelFont: AXIS_FONT,
        },
        {
          ...axis,
          size: 62,
          values: labels(isShare ? (tick) => `${decimal(100 * tick)}%` : decimal),
          ...(this.#options.log && { splits: logTicks, filter: (_, ticks) => ticks }),
        },
      ],
      series: [
        {},
        ...this.#series.map(({ colour, dash, width = 1.5 }, index) => ({
          stroke: colours[colour],
          width,
          dash: dash?.length ? dash : undefined,
          spanGaps: true,
          points: {
            // A single point makes no line, so it is always marked.
            show: () => this.#series[index].points.length <= (crowded ? 1 : MOST_MARKED_POINTS),
            size: 5,
            fill: colours[colour],
          },
        })),
      ],
      hooks: {
        draw: [(plot) => this.#markEnds(plot, colours)],
        setCursor: [(plot) => this.#point(plot, crowded)],
        setSelect: [(plot) => (this.#zoomed ||= plot.select.width > 0)],
      },
    };
  }

  #markEnds(plot, colours) {
    const { ctx, bbox } = plot;
    const size = 3 * devicePixelRatio;
    ctx.save();
    ctx.setLineDash([]);
    ctx.lineWidth = 1.5 * devicePixelRatio;
    for (const { points, colour, end } of this.#series.filter((each) => each.end)) {
      const [x, y] = [plot.valToPos(points.at(-1)[0], "x", true), plot.valToPos(points.at(-1)[1], "y", true)];
      if (x < bbox.left - 1 || x > bbox.left + bbox.width + 1) continue;
      ctx.strokeStyle = ctx.fillStyle = colours[colour];
      ctx.beginPath();
      if (end === "dot") ctx.arc(x, y, size, 0, 2 * Math.PI);
      for (const slope of end === "stop" ? [size, -size] : []) {
        ctx.moveTo(x - size, y - slope);
        ctx.lineTo(x + size, y + slope);
      }
      if (end === "dot") ctx.fill();
      else ctx.stroke();
    }
    ctx.restore();
  }

  /** Each curve's value nearest the pointer or, of many curves, only the nearest one's. */
  #point(plot, crowded) {
    const { left, top } = plot.cursor;
    this.#tooltip.hidden = !(left >= 0);
    if (this.#tooltip.hidden) return;
    const at = plot.posToVal(left, "x");
    const least = (items, cost) => items.reduce((best, item) => (cost(item) < cost(best) ? item : best));
    let near = this.#series.map((each) => [each, least(each.points, ([batch]) => Math.abs(batch - at))]);
    const distance = ([, [batch, value]]) =>
      Math.hypot(plot.valToPos(batch, "x") - left, plot.valToPos(value, "y") - top);
    if (crowded) near = [least(near, distance)];
    const line = ([each, [batch, value]]) =>
      h(
        "div",
        swatch(each),
        h("span", each.label),
        h("b", metricValue(this.metric, value)),
        h("span.muted", `at ${count(batch)}`),
      );
    patch(this.#tooltip, near.map(line));
    const room = this.#tooltip.parentElement.clientWidth - this.#tooltip.offsetWidth;
    const beside = left + 12 <= room ? left + 12 : left - 12 - this.#tooltip.offsetWidth;
    this.#tooltip.style.left = `${Math.max(-50, beside)}px`;
  }
}

function linearRange(ceiling) {
  return (_, least, most) => {
    if (least == null) return [0, 1];
    const margin = (most - least) * 0.06 || Math.abs(most) * 0.5 || 1;
    return [least >= 0 ? Math.max(0, least - margin) : least - margin, Math.min(ceiling, most + margin)];
  };
}

function logRange(_, least, most) {
  return least > 0 && most >= least ? [least / 1.2, most * 1.2] : [0.1, 1];
}

/** uPlot's own ticks assume a range from one power of ten to another, which wastes most of a chart. */
function logTicks(_plot, _axis, least, most) {
  const [first, last] = [Math.floor(Math.log10(least)), Math.ceil(Math.log10(most))];
  const span = Math.log10(most / least);
  const steps = span > 3 ? [1] : span > 0.9 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 6, 8];
  const ticks = [];
  for (let power = first; power <= last; power += Math.ceil(span / 6))
    ticks.push(...steps.map((step) => step * 10 ** power));
  return ticks.filter((tick) => tick >= least && tick <= most);
}
