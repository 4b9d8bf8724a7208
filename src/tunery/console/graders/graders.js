// The Graders page: the saved graders, and a form to save a new one.

import { route, send, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { time } from "../lib/format.js";
import { may } from "../lib/session.js";
import { fields, form, input } from "../components/forms.js";
import { FieldError } from "../components/problems.js";
import { heading, pagedList, panel, table } from "../components/widgets.js";
import { blameGrader, graderChooser } from "./grader_chooser.js";
import { graderAddress, graderKind } from "./grader_view.js";

export async function graders({ signal }) {
  const columns = {
    Name: ({ name }) => h("a", { href: graderAddress(name) }, name),
    Kind: ({ grader }) => graderKind(grader),
    Version: ({ version }) => version,
    Changed: (saved) => time(saved.created_at),
    ...(may("train") && { "": ({ name }) => h("div.buttons", newJobLink(name)) }),
  };
  const empty = "No saved graders yet. Save one to use it in jobs and evaluations, and to keep its versions.";
  const list = await pagedList(signal, "/graders", (items) => table(columns, items, empty));
  return [heading("Graders"), panel("", list), may("train") && panel("New grader", await newGraderForm(signal))];
}

/** Links to the New job page, with a saved grader chosen there. `grader` is "NAME" or "NAME@2". */
export function newJobLink(grader) {
  return h("a.button", { href: withQuery("#/jobs/new", { grader }) }, "New job");
}

/** Saves a grader as the name's next version, unless its latest is not `expected`. 0 expects a name that is new. */
export function saveGrader(name, grader, expected) {
  return send("PUT", withQuery(route`/graders/${name}`, { expected_version: expected }), { grader }).catch(blameGrader);
}

/** Returns the field for a new grader's or endpoint's name. Its `read()` gives the name, or throws a FieldError. */
export function nameField(hint) {
  const box = input("Name", "name", { required: true, maxlength: 64 }, hint);
  const read = () => {
    const name = box.control.value.trim();
    if (/^[A-Za-z0-9][\w.-]*$/.test(name)) return name;
    throw new FieldError(box.control, "use only letters, digits and . _ -, and start with a letter or a digit.");
  };
  return Object.assign(box, { read });
}

async function newGraderForm(signal) {
  const nameBox = nameField("Jobs and evaluations choose it by this name.");
  const chooser = await graderChooser("Grader", { offerSaved: false });
  const save = async () => {
    const name = nameBox.read();
    try {
      await saveGrader(name, chooser.read(), 0);
    } catch (error) {
      if (error.param !== "expected_version") throw error;
      throw new FieldError(nameBox.control, `there is a grader named ${name} already. Choose another name.`);
    }
    if (!signal.aborted) location.hash = graderAddress(name);
  };
  return form({ button: "Save the grader", draft: "new grader", reset: true }, save, fields(nameBox), chooser);
}
