// The operator's Ledger page: archives settled months to the blob store, and shows how far each has come.

import { get, route, send } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, size } from "../lib/format.js";
import { refreshPage } from "../lib/refresh.js";
import { plainWords } from "../lib/wording.js";
import { fields, form, input } from "../components/forms.js";
import { FieldError } from "../components/problems.js";
import { badge, code, heading, note, pagedList, panel, table } from "../components/widgets.js";

export async function ledger({ signal }) {
  const tenantName = tenantNamer();
  const columns = {
    Month: (archive) => h("b", archive.id),
    Status: (archive) => [
      badge(archive.status),
      Object.entries(archive.waiting_for).map(([tenant, reason]) =>
        note(tenantName(tenant), `: ${plainWords(reason)}`),
      ),
    ],
    Charges: (archive) => count(archive.charges),
    Size: (archive) => size(archive.bytes),
  };
  const list = await pagedList(signal, "/admin/ledger/archives", (items) =>
    table(columns, items, "No month has been archived."),
  );
  const start = async ({ month }) => {
    if (!/^\d{4}-\d{2}$/.test(month.trim())) throw new FieldError(monthField.control, "must be written as in 2026-03");
    await send("POST", route`/admin/ledger/archives/${month.trim()}`);
    await refreshPage();
  };
  const monthField = input("Month, in UTC", "month", { required: true, placeholder: "2026-03" });
  return [
    heading("Ledger"),
    panel("Archived months", list),
    panel(
      "Archive a month",
      note("This moves a month's charges from the database to the blob store. No statement or report changes."),
      form({ button: "Archive", draft: "month to archive", reset: true }, start, fields(monthField)),
    ),
  ];
}

/** Returns a function that shows a tenant's id, and its name once that has loaded. A deleted tenant has no name. */
function tenantNamer() {
  const requests = new Map(); // by the tenant's id, so that a redraw asks for nothing again
  return (id) => {
    const node = h("span", code(id));
    if (!requests.has(id))
      requests.set(
        id,
        get(route`/admin/tenants/${id}`).catch(() => null),
      );
    requests.get(id).then((tenant) => tenant && node.prepend(h("b", tenant.name), " "));
    return node;
  };
}
