// Formats numbers, money, times and names for display. Money is given in micro-dollars.

export const NONE = "–";

/** Formats a score to two decimals, or to two significant figures if it is under 0.1, so that only zero reads 0.00. */
export function score(value) {
  if (value == null) return NONE;
  const magnitude = Math.abs(value);
  if (magnitude >= 1000) return count(value);
  if (magnitude >= 0.1 || magnitude === 0) return value.toFixed(2);
  return magnitude >= 1e-4 ? value.toPrecision(2).replace(/(?<=\.\d\d+)0$/, "") : value.toExponential(1);
}

export function count(value) {
  return value == null ? NONE : Math.round(value).toLocaleString("en-US");
}

export function plural(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function milliseconds(value) {
  return value == null ? NONE : `${value < 100 ? value.toFixed(1) : count(value)} ms`;
}

/** Formats an amount exactly, to the micro-dollar. */
export function money(micros) {
  const options = { style: "currency", currency: "USD", maximumFractionDigits: 6 };
  return micros == null ? NONE : (micros / 1e6).toLocaleString("en-US", options);
}

/** Formats an amount to the cent, or to two significant figures if it is under ten cents. */
export function roughMoney(micros) {
  return money(Math.abs(micros) >= 1e5 ? Math.round(micros / 1e4) * 1e4 : Number(micros.toPrecision(2)));
}

/** Converts a field's dollars to micro-dollars, or to null if the field is empty. */
export function toMicros(dollars) {
  return dollars === "" ? null : Math.round(Number(dollars) * 1e6);
}

/** Formats a size in the decimal units in which storage is billed. */
export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${Number((bytes / 1000 ** power).toFixed(2))} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 120) return plural(seconds, "second");
  return seconds < 7200 ? `${count(seconds / 60)} minutes` : `${(seconds / 3600).toFixed(1)} hours`;
}

export function time(seconds) {
  return seconds ? new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) : NONE;
}

export function humanize(name) {
  return name.replaceAll("_", " ");
}

/** Returns a string as it is, and any other value as JSON. */
export function asText(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}

/** Returns a model's `[value, label]` for a menu. Names begin alike, so the label starts with the part that differs. */
export function modelOption(id) {
  // A fine-tuned model's id starts "ft:base:tenant:suffix:". Any other id is a base model's or an alias's name.
  const [kind, base, , suffix, ...rest] = id.split(":");
  const short = (name) => name.split("/").at(-1);
  if (kind !== "ft") return [id, id.includes("/") ? `${short(id)} (${id.split("/")[0]})` : id];
  return [id, [suffix, ...rest.reverse(), short(base)].filter(Boolean).join(" · ")];
}

/** Returns the menu option of a listed model, which cannot be chosen if this installation cannot serve it. */
export function servingOption(model) {
  return unlessRefused(modelOption(model.id), model.cannot_serve, "cannot be served here");
}

/** Returns the menu option of a listed model, which cannot be chosen if this installation cannot train it. */
export function trainingOption(model) {
  return unlessRefused(modelOption(model.id), model.cannot_train, "cannot be trained here");
}

function unlessRefused([value, label], reason, remark) {
  return reason ? [value, `${label}: ${remark}`, { disabled: true, title: reason }] : [value, label];
}
