// The Endpoints page: the saved addresses of outside models and services. Their keys are sent, and never shown or kept.

import { request, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { storedDraft } from "../lib/drafts.js";
import { count } from "../lib/format.js";
import { may } from "../lib/session.js";
import { actionButton, checkbox, fields, form, input } from "../components/forms.js";
import { FieldError } from "../components/problems.js";
import { code, heading, note, pagedList, panel, table } from "../components/widgets.js";
import { nameField } from "./graders.js";

const draftName = ({ id }) => `endpoint ${id}`;
const pathOf = (name) => route`/endpoints/${name}`;

export async function endpoints({ signal }) {
  const editorBox = h("div");
  let editor = null;
  let list = null;

  function edit(endpoint) {
    editor = endpoint && changeForm(endpoint, close);
    fill(editorBox, editor && panel(`Change ${endpoint.name}`, editor));
  }

  function close(closing) {
    if (editor === closing) edit(null);
    return list.refresh();
  }

  async function remove(endpoint) {
    await request("DELETE", pathOf(endpoint.name), { query: { expected_revision: endpoint.revision } });
    storedDraft(draftName(endpoint)).write(null);
    await close(editor?.endpointId === endpoint.id && editor);
  }

  function buttons(endpoint) {
    const open = () => {
      if (editor?.endpointId !== endpoint.id) edit(endpoint);
      editor.elements.url.focus();
    };
    const what = `${endpoint.name} (${endpoint.url})${endpoint.has_key ? " and its key" : ""}`;
    const question = `Delete ${what}? Graders, jobs and evaluations can then no longer call it, even if they are running.`;
    return h(
      "div.buttons",
      actionButton("Change", open),
      actionButton("Delete", () => remove(endpoint), { question }),
    );
  }

  const columns = {
    Name: ({ name }) => name,
    URL: ({ url }) => code(url),
    Key: (endpoint) => (endpoint.has_key ? "Saved" : "None"),
    "Tokens in": (endpoint) => count(endpoint.input_tokens),
    "Tokens out": (endpoint) => count(endpoint.output_tokens),
    ...(may("train") && { "": buttons }),
  };
  const draw = (items) => {
    if (!list && may("train")) edit(items.find((endpoint) => storedDraft(draftName(endpoint)).read()));
    editor?.follow(items);
    return table(
      columns,
      items,
      "No endpoints yet. An endpoint is the address and the key of an outside judge or service.",
    );
  };
  list = await pagedList(signal, "/endpoints", draw);
  return [
    heading("Endpoints"),
    panel(
      "",
      list,
      note("To use one, write ", code('"endpoint": "NAME"'), " in the definition of a judge or a service."),
    ),
    editorBox,
    may("train") && panel("New endpoint", newEndpointForm(list.refresh)),
  ];
}

function urlField(label, attributes) {
  const hint = "For a model, its base URL, without /chat/completions. The operator must allow it.";
  return input(label, "url", { required: true, inputmode: "url", ...attributes }, hint);
}

function keyField(label, hint) {
  return input(label, "api_key", { type: "password", autocomplete: "new-password" }, hint);
}

function newEndpointForm(onSaved) {
  const nameBox = nameField();
  const keyBox = keyField("API key", "Optional. It is stored encrypted, and is never shown again.");
  const save = async ({ url, api_key: key }) => {
    const name = nameBox.read();
    try {
      await send("PUT", pathOf(name), { url: url.trim(), api_key: key, expected_revision: "none" });
    } catch (error) {
      if (error.param !== "expected_revision") throw error;
      await onSaved();
      throw new FieldError(nameBox.control, `there is an endpoint named ${name} already. Change it in the list above.`);
    }
    if (keyBox.control.value === key) keyBox.control.value = "";
    await onSaved();
  };
  const boxes = fields(nameBox, urlField("URL"), keyBox);
  return form({ button: "Save the endpoint", draft: "new endpoint", reset: true }, save, boxes);
}

/**
 * Returns the form that changes an endpoint. Call its `follow(endpoints)` whenever the list is drawn.
 *
 * The server never sends a stored key to another URL, so a new URL needs the key again, or else its removal.
 */
function changeForm(endpoint, close) {
  let current = endpoint;
  const keyBox = keyField(
    "New API key",
    "A saved key is never sent to another URL, so type it again if the URL changes.",
  );
  const removal = checkbox("Remove the saved key");

  async function save({ url: typedUrl, api_key: typedKey }) {
    const url = typedUrl.trim();
    const key = typedKey.trim();
    const removes = current.has_key && removal.control.checked;
    if (key && removes) throw new FieldError(keyBox.control, "type a new key or remove the saved one, but not both.");
    if (url !== current.url && current.has_key && !key && !removes)
      throw new FieldError(keyBox.control, "type the key for the new URL, or tick “Remove the saved key”.");
    if (url !== current.url || key || removes)
      await send("PUT", pathOf(current.name), { url, api_key: key, expected_revision: current.revision });
    await close(node);
  }

  function follow(items) {
    current = items.find(({ id }) => id === endpoint.id) ?? current;
    removal.hidden = !current.has_key;
    node.draft.follow({ url: current.url });
  }

  const boxes = fields(urlField("New URL", { value: endpoint.url }), keyBox);
  const node = form({ button: "Save the changes", draft: draftName(endpoint) }, save, boxes, removal);
  node.querySelector(".buttons").append(actionButton("Close", () => close(node)));
  follow([]);
  return Object.assign(node, { follow, endpointId: endpoint.id });
}
