// A line chart over a job's steps.

import { fill, h, svg } from "../lib/dom.js";
import { humanize, score } from "../lib/format.js";

const CHARACTER_WIDTH = 7;
const MARGIN = { left: 44, right: 14, top: 18, bottom: 22 };
const MAX_POINTS = 400;
const COLOURS = 6;

/**
 * Returns a chart element. `onPick` is called with the step that the user clicks.
 *
 * Draw it with `element.show({series, alarms, changes, last, chosen})`. A series is `{name, points: [[step, value]]}`,
 * an alarm is `{step, alarm}`, and a change is the `{step, label}` at which a new grader took over. `last` is the job's
 * latest step, and `chosen` is a step to highlight.
 */
export function chart(label, { height = 220, onPick } = {}) {
  const plot = h("div.plot");
  const legend = h("figcaption");
  const node = h("figure.chart", plot, legend);
  let data = { series: [] };
  let shownJson;
  const legendStep = () => (data.chosen <= data.last ? data.chosen : null);
  const draw = () => plot.clientWidth && fill(plot, drawSvg(data, plot.clientWidth));

  function showLegend(step) {
    const entry = ({ name, points, colour }) => {
      const [pointStep, value] = points.findLast(([pointStep]) => step == null || pointStep <= step) ?? [];
      const earlier = step != null && pointStep < step && ` (step ${pointStep})`;
      return h(`span.colour-${colour}`, h("i"), `${name} `, h("b", score(value)), earlier);
    };
    fill(legend, step != null && data.series.length > 0 && h("b", `Step ${step}`), data.series.map(entry));
  }

  function drawSvg({ series, alarms = [], changes = [], last, chosen }, width) {
    if (!series.length) return h("p.empty", "The curve starts with the first step.");
    const downsampled = series.map((line) => ({ ...line, points: downsample(line.points) }));
    const values = downsampled.flatMap((line) => line.points.map(([, value]) => value));
    const yTicks = ticks(Math.min(0, ...values), Math.max(0, ...values), height / 55);
    const lastStep = Math.max(last, 1, ...series.map((line) => line.points.at(-1)[0]));
    const left = Math.max(MARGIN.left, ...yTicks.map((level) => 10 + CHARACTER_WIDTH * tickLabel(level).length));
    const bottom = height - MARGIN.bottom;
    const plotWidth = width - left - MARGIN.right;
    const x = (step) => left + (step / lastStep) * plotWidth;
    const y = (value) => bottom - ((value - yTicks[0]) / (yTicks.at(-1) - yTicks[0])) * (bottom - MARGIN.top);
    const stepAt = ({ clientX }) =>
      Math.round(Math.min(1, Math.max(0, (clientX - plot.getBoundingClientRect().left - left) / plotWidth)) * lastStep);
    const verticalLine = (kind, step) =>
      svg(`line.${kind}`, { x1: x(step), x2: x(step), y1: MARGIN.top - 4, y2: bottom });
    const labelBeside = (kind, step, level, text) => {
      const [side, anchor] = step > lastStep / 2 ? [-8, "end"] : [8, "start"];
      return svg(`text.${kind}`, { x: x(step) + side, y: level, "text-anchor": anchor }, text);
    };
    const summary = [
      label,
      ...alarms.map(({ step, alarm }) => `${humanize(alarm)} at step ${step}`),
      ...changes.map((change) => `${change.label} from step ${change.step}`),
    ].join("; ");
    return svg(
      onPick ? "svg.pickable" : "svg",
      {
        width,
        height,
        role: "img",
        "aria-label": summary,
        onpointermove: (event) => showLegend(stepAt(event)),
        onpointerleave: () => showLegend(legendStep()),
        onclick: onPick && ((event) => onPick(stepAt(event))),
      },
      yTicks.map((level) => [
        svg("line.grid", { x1: x(0), x2: x(lastStep), y1: y(level), y2: y(level) }),
        svg("text", { x: x(0) - 8, y: y(level) + 4, "text-anchor": "end" }, tickLabel(level)),
      ]),
      ticks(0, lastStep, width / 90)
        .filter((step) => step <= lastStep && Number.isInteger(step))
        .map((step) => svg("text", { x: x(step), y: height - 5, "text-anchor": "middle" }, String(step))),
      chosen != null && chosen <= lastStep && verticalLine("chosen", chosen),
      downsampled.map(({ points, colour }) =>
        svg(
          `g.colour-${colour}`,
          svg("polyline", { points: points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ") }),
          points.length <= 12 && points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 3 })),
        ),
      ),
      changes.map((change, index) => [
        verticalLine("change", change.step - 0.5),
        labelBeside("change", change.step - 0.5, bottom - 6 - 13 * (index % 3), `${change.label} →`),
      ]),
      [...Map.groupBy(alarms, (alarm) => alarm.step)].map(([step, raised], index) => {
        const names = raised.map((alarm) => humanize(alarm.alarm)).join(", ");
        return [
          verticalLine("alarm", step),
          svg("text.alarm", { x: x(step), y: 10, "text-anchor": "middle" }, "▼"),
          labelBeside("alarm", step, 10 + 13 * (index % 3), names),
        ];
      }),
    );
  }

  node.show = (newData) => {
    const json = JSON.stringify(newData);
    if (json === shownJson) return; // polling must not reset the legend under the pointer
    shownJson = json;
    const series = newData.series.map((line, index) => ({ ...line, colour: index % COLOURS }));
    data = { ...newData, series: series.filter((line) => line.points.length) };
    // The room is kept before the first drawing, so that the page does not shift under a restored scroll position.
    plot.style.minHeight = data.series.length ? `${height}px` : "";
    draw();
    showLegend(legendStep());
  };
  // Drawing within the observer's own call would change the size that it observes.
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(plot);
  return node;
}

/** Returns about `tickCount` round numbers that span the range. */
function ticks(low, high, tickCount) {
  const rough = (high - low || 1) / Math.max(tickCount, 2);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 2.5, 5, 10].find((factor) => factor * unit >= rough);
  const first = Math.floor(low / gap);
  const length = Math.max(Math.ceil(high / gap - 1e-9) - first, 1) + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * gap).toPrecision(12)));
}

/** Writes a tick's value exactly, however small it is. */
function tickLabel(level) {
  if (level !== 0 && Math.abs(level) < 1e-4) return level.toExponential();
  return level.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 4 });
}

/** Reduces a series to at most MAX_POINTS points, by averaging runs of steps. */
function downsample(points) {
  const size = Math.ceil(points.length / MAX_POINTS);
  const runs = Array.from({ length: Math.ceil(points.length / size) }, (_, index) =>
    points.slice(index * size, (index + 1) * size),
  );
  return runs.map((run) => [0, 1].map((axis) => run.reduce((sum, point) => sum + point[axis], 0) / run.length));
}
