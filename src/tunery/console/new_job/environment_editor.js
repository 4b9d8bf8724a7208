// Chooses a task's environment: Python source, a folder, an HTTP service or an OpenEnv server.

import { getUpTo } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { field, fields, select } from "../components/forms.js";
import { FieldError, clearErrors } from "../components/problems.js";
import { folderChooser } from "../graders/folder_chooser.js";
import { numberField, textField, unseenControl } from "./field_types.js";

const KINDS = [
  ["", "None"],
  ["python", "New, in Python"],
  ["folder", "A folder, with an environment.py"],
  ["http", "An HTTP service"],
  ["openenv", "An OpenEnv server"],
];
const REWARDS = [
  ["sum", "The sum of the steps' rewards"],
  ["last", "The last step's reward"],
];
const PYTHON = `def add(first: float, second: float) -> float:
    """Add two numbers. Each function with typed arguments is a tool."""
    return first + second


def reward(sample, item):
    return float(sample["output_text"].strip() == str(item["answer"]))
`;

/** Returns an element whose `read()` gives the environment or null, and whose `choose(environment)` sets it. */
export async function environmentEditor(param) {
  const menu = select(KINDS, { onchange: showKind });
  const endpoints = (await getUpTo(100, "/endpoints")).data.map(({ name }) => new Option(`endpoint:${name}`));
  const suggestions = h("datalist", { id: `${param}-endpoints` }, endpoints);
  const address = (label) =>
    textField(label, `${param} ${param}.url ${param}.endpoint`, {
      list: suggestions.id,
      placeholder: "https://…",
      hint: "Its URL, or endpoint:NAME for a saved endpoint and its key.",
    });
  const sourceBox = {
    rows: 10,
    spellcheck: "false",
    wrap: "off",
    value: PYTHON,
    "data-param": `${param} ${param}.source`,
  };
  const definitions = {
    python: field("Environment's source", h("textarea.source", sourceBox)),
    folder: folderChooser("Environment's folder", { main: "environment.py", param: `${param} ${param}.source` }),
    http: address("HTTP service"),
    openenv: address("OpenEnv server"),
  };
  const limits = limitFields(param);
  const openEnvOptions = openEnvFields(param);
  const withoutField = unseenControl("The environment's options without a field", {});
  const optionFields = () => ({ ...limits, ...(menu.value === "openenv" ? openEnvOptions : {}) });

  function showKind() {
    for (const [kind, part] of Object.entries(definitions)) part.hidden = kind !== menu.value;
    for (const part of Object.values(limits)) part.hidden = !menu.value;
    for (const part of Object.values(openEnvOptions)) part.hidden = menu.value !== "openenv";
    menu.dataset.param = menu.value ? `${param}.type` : param;
    clearErrors(node);
  }

  function readDefinition() {
    const part = definitions[menu.value];
    if (menu.value === "folder") return part.read();
    if (menu.value === "python") return { type: "python", source: part.control.value };
    if (!part.read()) throw new FieldError(part.control, "give its URL, or endpoint:NAME.");
    const [, endpoint] = part.read().match(/^endpoint:(.*)/) ?? [];
    return { type: menu.value, ...(endpoint ? { endpoint } : { url: part.read() }) };
  }

  function read() {
    if (!menu.value) return null;
    const options = Object.entries(optionFields()).map(([name, part]) => [name, part.read()]);
    return { ...withoutField.value[menu.value], ...readDefinition(), ...Object.fromEntries(options) };
  }

  function choose(environment) {
    const { type = "", source, bundle, url, endpoint, ...options } = environment ?? {};
    menu.value = bundle ? "folder" : type;
    if (bundle) definitions.folder.choose(environment);
    else if (type === "python") definitions.python.control.value = source;
    else definitions[type]?.choose(url ?? `endpoint:${endpoint}`);
    for (const [name, part] of Object.entries(optionFields())) part.choose(options[name]);
    const others = Object.entries(options).filter(([name]) => !(name in optionFields()));
    withoutField.value = environment ? { [menu.value]: Object.fromEntries(others) } : {};
    showKind();
  }

  const node = h(
    "div",
    field("Environment", menu, "It gives the model tools to call. To train on its reward, choose that as the grader."),
    definitions.python,
    definitions.folder,
    fields(definitions.http, definitions.openenv, Object.values(openEnvOptions), Object.values(limits)),
    suggestions,
    withoutField,
  );
  showKind();
  return Object.assign(node, { read, choose });
}

function limitFields(param) {
  return {
    max_turns: numberField("Turns per episode", `${param}.max_turns`, { hint: "The most that the model may take." }),
    max_seconds: numberField("Seconds per episode", `${param}.max_seconds`, { hint: "For all of its tool calls." }),
  };
}

function openEnvFields(param) {
  const observed = textField("Fields that the model reads", `${param}.observation_fields observation_fields`, {
    placeholder: "All but metadata",
    hint: "The observation's fields, with commas between them.",
  });
  const readText = observed.read;
  observed.read = () => readText()?.match(/[^,\s](?:[^,]*[^,\s])?/g);
  const reward = select(REWARDS, { "data-param": `${param}.reward` });
  return {
    text_action: textField("Text action", `${param}.text_action text_action`, {
      hint: "The action's field that takes the model's text. Without it, the model calls tools.",
    }),
    observation_fields: observed,
    reward: Object.assign(field("An episode's reward", reward), {
      read: () => reward.value,
      choose: (value) => (reward.value = value ?? "sum"),
    }),
    max_sessions: numberField("Episodes at once", `${param}.max_sessions max_sessions`),
  };
}
