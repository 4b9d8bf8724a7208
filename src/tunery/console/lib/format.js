// Numbers, money and times, as the console writes them.

export const NONE = "–";

export function score(value) {
  return value == null ? NONE : Math.abs(value) >= 1000 ? count(value) : value.toFixed(2);
}

export function count(value) {
  return value == null ? NONE : Math.round(value).toLocaleString("en-US");
}

export function several(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function milliseconds(value) {
  return value == null ? NONE : `${value < 100 ? value.toFixed(1) : count(value)} ms`;
}

/** Exact to the micro-dollar. */
export function money(micros) {
  const options = { style: "currency", currency: "USD", maximumFractionDigits: 6 };
  return micros == null ? NONE : (micros / 1e6).toLocaleString("en-US", options);
}

/** To the cent, or to two figures where that is finer. */
export function roughMoney(micros) {
  return money(Math.abs(micros) >= 1e5 ? Math.round(micros / 1e4) * 1e4 : Number(micros.toPrecision(2)));
}

/** The micro-dollars in a number field, or null if it is empty. */
export function micros(dollars) {
  return dollars === "" ? null : Math.round(Number(dollars) * 1e6);
}

export function duration(seconds) {
  if (seconds < 120) return several(seconds, "second");
  return seconds < 7200 ? `${count(seconds / 60)} minutes` : `${(seconds / 3600).toFixed(1)} hours`;
}

export function time(seconds) {
  return seconds ? new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) : NONE;
}

export function words(name) {
  return name.replaceAll("_", " ");
}

/** Any value from a user's row. */
export function asText(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}

/** An option for a menu. Models' names are long and begin alike, so what tells them apart goes first. */
export function modelOption(id) {
  const [kind, base, , suffix, ...rest] = id.split(":");
  const short = (name) => name.split("/").at(-1);
  if (kind !== "ft") return [id, id.includes("/") ? `${short(id)} (${id.split("/")[0]})` : id];
  return [id, [suffix, ...rest.reverse(), short(base)].filter(Boolean).join(" · ")];
}
