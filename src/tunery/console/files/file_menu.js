// A menu of the tenant's files. It lists the newest at first, and the older ones on request.

import { getUpTo } from "../lib/api.js";
import { same } from "../lib/comparing.js";
import { fill, h } from "../lib/dom.js";
import { time } from "../lib/format.js";
import { latestOnly, poll } from "../lib/refresh.js";
import { actionButton } from "../components/forms.js";

const NEWEST = 200;
const PAGE_SIZE = 10_000;
const REFRESH_SECONDS = 10;

/**
 * Returns a <select> whose first option is `empty`. It has `older`, the button that lists every file, and
 * `show(value, label)`, which selects that value even if it is not listed. With a `signal`, it polls.
 */
export async function fileMenu(empty, attributes, signal) {
  const menu = h("select", attributes);
  let limit = NEWEST;
  let listed = [];
  let chosen = ["", empty];

  function draw() {
    const isListed = chosen[0] === "" || listed.some(([id]) => id === chosen[0]);
    const options = [["", empty], ...(isListed ? [] : [chosen]), ...listed];
    // Redrawing would disturb a menu that is open.
    const shown = [...menu.options].map(({ value, label }) => [value, label]);
    if (!same(options, shown))
      fill(
        menu,
        options.map(([value, label]) => h("option", { value }, label)),
      );
    menu.value = chosen[0];
  }

  const refresh = latestOnly(
    () => getUpTo(limit, "/files", {}, PAGE_SIZE),
    ({ data, more }) => {
      listed = labelled(data);
      menu.older.hidden = !more;
      draw();
    },
  );
  const listAll = async () => {
    limit = Infinity;
    await refresh();
    menu.focus();
  };
  menu.older = actionButton("List older files too", listAll, { kind: "link" });
  menu.show = (value, label) => {
    chosen = [value, label];
    draw();
  };
  await refresh();
  if (signal) poll(signal, refresh, REFRESH_SECONDS);
  return menu;
}

export function fileLabel(file) {
  return `${file.filename}, ${time(file.created_at)}`;
}

/** Returns `[id, label]` for each file. Files of the same name and minute are told apart by their ids. */
function labelled(files) {
  const byLabel = Map.groupBy(files, fileLabel);
  return files.map((file) => {
    const label = fileLabel(file);
    return [file.id, byLabel.get(label).length > 1 ? `${label} (${file.id})` : label];
  });
}
