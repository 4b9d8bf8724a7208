// Shows an evaluation's results, and writes scores so that different ones look different.

import { h } from "../lib/dom.js";
import { count, milliseconds, money, score } from "../lib/format.js";
import { code, note, table } from "../components/widgets.js";

const MAX_DIGITS = 9;

/** Returns `value` minus `baseline`, or null if either is. As on the server, an error of rounding is no difference. */
export function difference(value, baseline) {
  if (value == null || baseline == null) return null;
  const isClose = Math.abs(value - baseline) <= 1e-9 * Math.max(Math.abs(value), Math.abs(baseline));
  return isClose ? 0 : Number((value - baseline).toPrecision(6));
}

/** Returns a function that writes a score with enough digits to tell `scores` apart. */
export function scoreWriter(scores) {
  const tellsApart = (write) =>
    scores.every((one) => scores.every((other) => !difference(one, other) || write(one) !== write(other)));
  let write = score;
  for (let digits = 3; digits <= MAX_DIGITS && !tellsApart(write); digits++)
    write = (value) => (value ? value.toPrecision(digits) : score(value));
  return write;
}

export function signedScore(value) {
  return (value > 0 ? "+" : "") + score(value);
}

/** Shows each model's results. `link(text, view)` returns a link to some of the evaluation's rows. */
export function resultsTable(results, link) {
  const scoreCell = (measure) => {
    const write = scoreWriter(results.map((result) => measure(result).score.mean));
    return (result) => meanAndInterval(measure(result).score, write);
  };
  const rowsLink = (number, only, { label }) => (number ? link(count(number), { only, model: label }) : "0");
  const guardRails = Object.keys(results[0]?.guard_rails ?? {}).map((name) => [
    `Guard rail: ${name}`,
    scoreCell((result) => result.guard_rails[name]),
  ]);
  const columns = {
    Model: (result) => code(result.label),
    Score: scoreCell((result) => result),
    "Against the first": (result) => againstTheFirst(result, link),
    ...Object.fromEntries(guardRails),
    Errors: (result) => [
      rowsLink(result.errors, "errors", result),
      result.first_error && note(lastLine(result.first_error)),
    ],
    "Cut off": (result) => rowsLink(result.truncated, "cut_off", result),
    "Median latency": (result) => milliseconds(result.latency_p50),
    "Cost of 1,000 requests": (result) => money(result.micros_per_1000_requests),
  };
  return [
    table(columns, results, "Results come when every row is done."),
    results.length > 0 && note("Ranges are 95% confidence intervals, and need at least ten rows."),
  ];
}

function againstTheFirst({ difference: estimate, label: model, score: { mean } }, link) {
  const write = (value) => signedScore(value != null && difference(mean + value, mean) === 0 ? 0 : value);
  return (
    estimate && [
      meanAndInterval(estimate, write),
      note(link("Rows that differ", { only: "different", sort: "gap", order: "desc", model })),
    ]
  );
}

/** Returns the line of an error that says what went wrong. The error's row has the whole traceback. */
function lastLine(error) {
  return error.trim().split("\n").at(-1);
}

function meanAndInterval({ mean, low, high }, write) {
  return [h("b", write(mean)), low != null && note(`${write(low)} to ${write(high)}`)];
}
