// An evaluation's rows, with the models' answers side by side. The server sorts and filters them, as the URL says.

import { get, getUpTo, route, withQuery } from "../lib/api.js";
import { fill, h, redrawOnChange } from "../lib/dom.js";
import { count, plural } from "../lib/format.js";
import { latestOnly } from "../lib/refresh.js";
import { actionButton, field, fields, runAndShowError, select } from "../components/forms.js";
import { panel } from "../components/widgets.js";
import { sideBySide } from "./side_by_side.js";

const PAGE_ROWS = 25;
// Each choice is its value, its label, and whether it compares a model with the first.
const SORTS = [
  ["line asc", "The file's order"],
  ["gap desc", "Largest difference first", true],
  ["difference asc", "Largest loss first", true],
  ["difference desc", "Largest gain first", true],
  ["score asc", "Lowest score first"],
  ["score desc", "Highest score first"],
];
const FILTERS = [
  ["", "All rows"],
  ["different", "Where the scores differ", true],
  ["worse", "Worse than the first model", true],
  ["better", "Better than the first model", true],
  ["same", "Where the scores are equal", true],
  ["errors", "With an error"],
  ["cut_off", "With a cut-off answer"],
];

/** Returns the address of an evaluation's page with a view of its rows: `{sort, order, only, model}`, as in the API. */
export function rowsAddress(id, view) {
  return withQuery(route`#/evaluations/${id}`, view);
}

/**
 * Returns the rows and their menus. Its `link(text, view)` returns a link to a view of them, and `follow(rowsDone)`
 * fetches them again if more have been answered.
 */
export async function rowBrowser({ id, file, settings, rows_done: rowsDone }, query) {
  const labels = settings.models.map(({ label }) => label);
  const menus = viewMenus(labels, () => runAndShowError(menus, showView));
  const list = h("div");
  const node = h("div", panel("Rows", menus), list);
  const addFields = fieldReader(file);
  let limit = PAGE_ROWS;
  let rowsShown = rowsDone;

  const draw = redrawOnChange(list, ({ data, more, total, only }) => [
    h("p.note", { role: "status" }, summary(data.length, total, only)),
    data.map((row) => sideBySide(row, labels)),
    more && actionButton("Show more", showMore),
  ]);
  const refresh = latestOnly(
    async () => {
      const page = await fetchRows(id, menus.read(), limit);
      return { ...page, data: await addFields(page.data) };
    },
    (page) => {
      draw(page);
      list.hidden = false;
    },
  );

  function showMore() {
    limit += PAGE_ROWS;
    return refresh();
  }

  async function showView() {
    const address = rowsAddress(id, menus.read());
    if (address !== location.hash) history.pushState(null, "", address);
    limit = PAGE_ROWS;
    rowsShown = null; // so that the next poll tries again if this request fails
    list.hidden = true; // its rows are those of the earlier view
    await refresh();
  }

  async function follow(done) {
    if (done === rowsShown) return;
    await refresh();
    rowsShown = done;
  }

  function link(text, view) {
    const onclick = async (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      menus.set(view);
      await runAndShowError(menus, showView);
      menus.querySelector("select").focus({ preventScroll: true });
      node.scrollIntoView();
    };
    return h("a", { href: rowsAddress(id, view), onclick }, text);
  }

  menus.set(Object.fromEntries(query));
  await refresh();
  return Object.assign(node, { link, follow });
}

/** Fetches the first rows of a view, and counts all of them. */
async function fetchRows(id, view, limit) {
  const path = route`/evaluations/${id}/answers`;
  const { data, more } = await getUpTo(limit, path, view);
  const total = more ? (await get(path, { only: view.only, model: view.model, limit: 1 })).total : data.length;
  return { data, more, total, only: view.only };
}

/** Returns a function that gives rows their fields from the file, if they were stored without them. */
function fieldReader(fileId) {
  const items = new Map();
  return async (rows) => {
    const lacking = rows.filter(({ item, line }) => !item && !items.has(line)).slice(-PAGE_ROWS);
    if (lacking.length) {
      const query = new URLSearchParams(lacking.map(({ line }) => ["line", line]));
      const found = await get(route`/files/${fileId}/preview` + `?${query}`).catch(() => ({ data: [] }));
      for (const { line, item } of found.data) items.set(line, item);
    }
    return rows.map((row) => ({ ...row, item: row.item ?? items.get(row.line) }));
  };
}

/** Returns the menus, whose `read()` gives the view that they show, and whose `set(view)` shows another. */
function viewMenus(labels, onChange) {
  const offered = (choices) => choices.filter(([, , compares]) => !compares || labels.length > 1);
  const menu = (choices) => select(offered(choices).map(([value, label]) => [value, label]));
  const [only, sort, model] = [menu(FILTERS), menu(SORTS), select([])];
  const compares = (choices, { value }) => choices.find(([each]) => each === value)[2];
  const choose = (control, value) => {
    control.value = value;
    if (control.selectedIndex < 0) control.selectedIndex = 0;
  };

  /** Offers the models that the sort and the filter can apply to. */
  function offerModels(chosen) {
    const isComparing = compares(FILTERS, only) || compares(SORTS, sort);
    const needsOne = isComparing || sort.value.startsWith("score");
    const options = labels.slice(isComparing ? 1 : 0).map((label) => new Option(label, label));
    fill(model, !needsOne && new Option("Any model", ""), options);
    choose(model, chosen || (needsOne ? labels[1] : ""));
  }

  function read() {
    const [by, order] = sort.selectedIndex ? sort.value.split(" ") : [];
    return { only: only.value, sort: by, order, model: labels.length > 1 ? model.value : null };
  }

  function set(view) {
    choose(only, view.only ?? "");
    choose(sort, `${view.sort} ${view.order ?? "asc"}`);
    offerModels(view.model);
  }

  const node = fields(field("Show", only), field("Sort by", sort), labels.length > 1 && field("For the model", model));
  node.addEventListener("change", () => {
    offerModels(model.value);
    onChange();
  });
  return Object.assign(node, { read, set });
}

function summary(shown, total, isFiltered) {
  if (!total) return isFiltered ? "No rows match." : "No rows have been answered.";
  return `${shown < total ? `The first ${count(shown)} of ` : ""}${plural(total, isFiltered ? "matching row" : "row")}`;
}
