// A line chart over a job's steps.

import { fill, h, svg } from "../lib/dom.js";
import { score, words } from "../lib/format.js";

const MARGIN = { left: 44, right: 14, top: 18, bottom: 22 };
const MOST_POINTS = 400;
const COLOURS = 6;

/**
 * The element's `show` takes `series` of `{name, points: [[step, value]]}`, `alarms` of `{step, alarm}`, the `last` step and
 * the `chosen` one. `onPick` hears of a click on a step.
 */
export function chart(label, { height = 220, onPick } = {}) {
  const [plot, legend] = [h("div.plot"), h("figcaption")];
  const node = h("figure.chart", plot, legend);
  let data = { series: [] };
  const draw = () => plot.clientWidth && fill(plot, drawing(data, plot.clientWidth));

  function describe(step) {
    const entry = ({ name, points, colour }) => {
      const [at, value] = points.findLast(([each]) => step == null || each <= step) ?? [];
      const earlier = step != null && at < step && ` (step ${at})`;
      return h(`span.colour-${colour}`, h("i"), `${name} `, h("b", score(value)), earlier);
    };
    fill(legend, step != null && h("b", `Step ${step}`), data.series.map(entry));
  }

  function drawing({ series, alarms = [], last, chosen }, width) {
    if (!series.length) return h("p.empty", "The curve starts with the first step.");
    const thinned = series.map((each) => ({ ...each, points: thin(each.points) }));
    const values = thinned.flatMap((each) => each.points.map(([, value]) => value));
    const levels = ticks(Math.min(0, ...values), Math.max(0, ...values), height / 55);
    const [end, bottom, across] = [Math.max(last, 1), height - MARGIN.bottom, width - MARGIN.left - MARGIN.right];
    const x = (step) => MARGIN.left + (step / end) * across;
    const y = (value) => bottom - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (bottom - MARGIN.top);
    const stepAt = ({ clientX }) =>
      Math.round(Math.min(1, Math.max(0, (clientX - plot.getBoundingClientRect().left - MARGIN.left) / across)) * end);
    const upright = (kind, step) => svg(`line.${kind}`, { x1: x(step), x2: x(step), y1: MARGIN.top - 4, y2: bottom });
    const summary = [label, ...alarms.map(({ step, alarm }) => `${words(alarm)} at step ${step}`)].join("; ");
    return svg(
      onPick ? "svg.pickable" : "svg",
      {
        width,
        height,
        role: "img",
        "aria-label": summary,
        onpointermove: (event) => describe(stepAt(event)),
        onpointerleave: () => describe(chosen),
        onclick: onPick && ((event) => onPick(stepAt(event))),
      },
      levels.map((level) => [
        svg("line.grid", { x1: x(0), x2: x(end), y1: y(level), y2: y(level) }),
        svg(
          "text",
          { x: x(0) - 8, y: y(level) + 4, "text-anchor": "end" },
          level.toLocaleString("en-US", { notation: "compact" }),
        ),
      ]),
      ticks(0, end, width / 90)
        .filter((step) => step <= end && Number.isInteger(step))
        .map((step) => svg("text", { x: x(step), y: height - 5, "text-anchor": "middle" }, String(step))),
      chosen != null && upright("chosen", chosen),
      thinned.map(({ points, colour }) =>
        svg(
          `g.colour-${colour}`,
          svg("polyline", { points: points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ") }),
          points.length <= 12 && points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 3 })),
        ),
      ),
      [...Map.groupBy(alarms, (each) => each.step)].map(([step, raised], at) => {
        const [side, anchor] = step > end / 2 ? [-8, "end"] : [8, "start"];
        const names = raised.map((each) => words(each.alarm)).join(", ");
        return [
          upright("alarm", step),
          svg("text.alarm", { x: x(step), y: 10, "text-anchor": "middle" }, "▼"),
          svg("text.alarm", { x: x(step) + side, y: 10 + 13 * (at % 3), "text-anchor": anchor }, names),
        ];
      }),
    );
  }

  node.show = (given) => {
    const series = given.series.map((each, at) => ({ ...each, colour: at % COLOURS }));
    data = { ...given, series: series.filter((each) => each.points.length) };
    draw();
    describe(data.chosen);
  };
  // Drawing within the observer's own call would change the size that it observes.
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(plot);
  return node;
}

/** Round numbers that span the range, about `wanted` of them. */
function ticks(low, high, wanted) {
  const rough = (high - low || 1) / Math.max(wanted, 2);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 2.5, 5, 10].find((factor) => factor * unit >= rough);
  const first = Math.floor(low / gap);
  const length = Math.max(Math.ceil(high / gap - 1e-9) - first, 1) + 1;
  return Array.from({ length }, (_, at) => Number(((first + at) * gap).toPrecision(12)));
}

/** A long job is drawn as the means of runs of steps. */
function thin(points) {
  const size = Math.ceil(points.length / MOST_POINTS);
  const runs = Array.from({ length: Math.ceil(points.length / size) }, (_, at) =>
    points.slice(at * size, (at + 1) * size),
  );
  return runs.map((run) => [0, 1].map((axis) => run.reduce((sum, point) => sum + point[axis], 0) / run.length));
}
