// A run's first tab: its curves, and the timeline of its steps.

import { loadCharts, seriesStyle } from "../chart.js";
import { ChartGrid, Curves, curveParts, curveTitle } from "../curves.js";
import { h, patch } from "../dom.js";
import { linkTo } from "../place.js";
import { isLive } from "../poller.js";
import { nothing, paramTick, working } from "../widgets.js";
import { downloadMetrics } from "./downloads.js";
import { Timeline } from "./timeline.js";

const LOSSES = [
  ["loss", "training"],
  ["validation.loss", "validation"],
  ["epoch_loss", "epoch mean"],
];

export function overviewTab() {
  const [curves, grid, timeline, tools] = [new Curves(), new ChartGrid(), new Timeline(), h("div")];
  const lost = h("p.muted");
  return {
    element: h("div.stack", lost, tools, grid.element, timeline.element),
    load: (run) => Promise.all([loadCharts(), curves.update(run), timeline.update(run)]),
    unsettled: () => timeline.atWork,
    draw(run, { hasParent }) {
      const any = curves.names.length > 0;
      const waiting = isLive(run.status) ? "The curves begin once the run trains." : "This run recorded no metrics.";
      patch(tools, any ? curveTools(run, hasParent) : h("div.card", nothing(waiting)));
      lost.textContent = curves.warnings.join(" ");
      lost.hidden = !curves.warnings.length;
      grid.show(any ? runCharts(curves) : []);
      timeline.draw(run);
    },
  };
}

function curveTools(run, hasParent) {
  return h(
    "div.tools",
    paramTick("scale", "Log scale for loss", "log"),
    h("span.muted.optional", "Drag to zoom, double-click to go back"),
    hasParent &&
      h("a.button", { href: linkTo("compare", { runs: `${run.parent.id},${run.id}` }) }, "Compare with parent"),
    h("button", { onclick: working(() => downloadMetrics(run.id)) }, "Download CSV"),
  );
}

function runCharts(curves) {
  const series = (name, label, index) => ({ label, points: curves.points(name), ...seriesStyle(index) });
  const single = (name, index) => ({
    name,
    title: curveTitle(name),
    series: [series(name, name.replace("validation.", ""), index)],
  });
  const validation = curves.names.filter((name) => name.startsWith("validation.") && name !== "validation.loss");
  const logged = curves.names.map(curveParts).filter(([group]) => group.endsWith("logged"));
  const loggedChart = (own) => ({
    name: `logged.${own}`,
    title: curveTitle(`logged.${own}`),
    series: [series(`logged.${own}`, "training", 0), series(`epoch_logged.${own}`, "epoch mean", 2)],
  });
  return [
    { name: "loss", title: "Loss", series: LOSSES.map(([name, label], index) => series(name, label, index)) },
    ...validation.map((name) => single(name, 1)),
    ...(curves.names.includes("lr") ? [single("lr", 0)] : []),
    ...[...new Set(logged.map(([, own]) => own))].sort().map(loggedChart),
  ];
}
