// The operator's Ledger page: archives settled months to the blob store, and shows how far each has come.

import { route, send } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, size } from "../lib/format.js";
import { fields, form, input } from "../components/forms.js";
import { badge, code, heading, note, pagedList, panel, table } from "../components/widgets.js";

export async function ledger({ signal }) {
  const columns = {
    Month: (archive) => h("b", archive.id),
    Status: (archive) => [
      badge(archive.status),
      Object.entries(archive.waiting_for).map(([tenant, reason]) => note(code(tenant), ` ${reason}`)),
    ],
    Charges: (archive) => count(archive.charges),
    Size: (archive) => size(archive.bytes),
  };
  const list = await pagedList(signal, "/admin/ledger/archives", (items) =>
    table(columns, items, "No month has been archived."),
  );
  const start = async ({ month }) => {
    await send("POST", route`/admin/ledger/archives/${month}`);
    await list.refresh();
  };
  const month = { required: true, pattern: "\\d{4}-\\d{2}", placeholder: "2026-03" };
  return [
    heading("Ledger"),
    panel("Archived months", list),
    panel(
      "Archive a month",
      note("This moves a month's charges from the database to the blob store. No statement or report changes."),
      form(
        { button: "Archive", draft: "month to archive", reset: true },
        start,
        fields(input("Month, in UTC", "month", month)),
      ),
    ),
  ];
}
