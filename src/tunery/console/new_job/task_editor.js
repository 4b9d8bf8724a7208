// One task of a job: its data, its environment and its graders.

import { h } from "../lib/dom.js";
import { actionButton, fields } from "../components/forms.js";
import { FieldError } from "../components/problems.js";
import { fileChooser } from "../files/file_chooser.js";
import { graderChooser } from "../graders/grader_chooser.js";
import { auditSection } from "./audit_section.js";
import { environmentEditor } from "./environment_editor.js";
import { jsonField, numberField, textField, unseenControl } from "./field_types.js";

let lastKey = 0;

/** Returns a task's panel. Its fields' parameters start with its `key`, which stays the same when tasks are removed. */
export async function taskEditor({ supervised, signal, onRemove }) {
  const key = `task${++lastKey}`;
  // The bare name lets a message that mentions the parameter be worded with the field's label.
  const paramOf = (name) => `${key}.${name} ${name}`;
  const [training, validation, grader, evaluationGrader, environment] = await Promise.all([
    fileChooser("Training data", { supervised, signal, param: paramOf("training_file") }),
    fileChooser("Validation data", { supervised, signal, param: paramOf("validation_file"), optional: true }),
    graderChooser("Grader", { param: `${key}.grader` }),
    graderChooser("Evaluation grader", {
      param: `${key}.evaluation_grader`,
      optional: true,
      hint: "Gives an independent score on the validation data, and is never trained on.",
    }),
    environmentEditor(`${key}.environment`),
  ]);
  const name = textField("Task name", `${key}.name`, { maxlength: 40, hint: "It labels the task's curves." });
  const weight = numberField("Weight", `${key}.weight`, {
    placeholder: "1",
    hint: "Its share of the prompts, beside the other tasks' weights.",
  });
  const schema = jsonField(
    "JSON schema",
    paramOf("response_format"),
    "Holds every answer to this schema. Call the trained model with the same one.",
  );
  const withoutField = unseenControl("Options without a field", {});
  const audit = auditSection(key, { training, grader, environment });
  const title = h("h2", { id: `${key}-title` });
  const naming = fields(name, weight);
  const grading = h("div", environment, grader, audit, evaluationGrader, schema);
  const removal = actionButton("Remove this task", () => onRemove(node), {
    question: "Remove this task, and what you typed in it?",
  });
  const taskName = () => (naming.hidden ? "" : (name.read() ?? name.control.placeholder));

  /** Shows the fields that suit the task's `number` among `count` tasks, and the job's method. */
  function arrange(number, count) {
    naming.hidden = supervised() || (count === 1 && !name.read());
    grading.hidden = supervised();
    removal.hidden = count === 1;
    name.control.placeholder = `task-${number}`;
    if (naming.hidden) title.textContent = supervised() ? "Data" : "Data and grader";
    else title.textContent = `Task ${number}`;
  }

  function read(takenNames) {
    if (takenNames.includes(taskName())) throw new FieldError(name.control, "another task has this name.");
    const files = { training_file: training.read(), validation_file: validation.read() };
    if (supervised()) return files;
    return {
      ...withoutField.value,
      ...(naming.hidden ? {} : { name: taskName(), weight: weight.read() }),
      ...files,
      environment: environment.read(),
      grader: grader.read(),
      evaluation_grader: evaluationGrader.read(),
      response_format: toResponseFormat(schema.read()),
    };
  }

  function choose(task) {
    const choosers = {
      name,
      weight,
      training_file: training,
      validation_file: validation,
      environment,
      grader,
      evaluation_grader: evaluationGrader,
      response_format: { choose: (format) => schema.choose(fromResponseFormat(format)) },
    };
    for (const [option, chooser] of Object.entries(choosers)) chooser.choose(task[option] ?? null);
    withoutField.value = Object.fromEntries(Object.entries(task).filter(([option]) => !(option in choosers)));
  }

  function preselect(choices) {
    if (choices.file) training.choose(choices.file);
    if (choices.grader) grader.choose(choices.grader);
  }

  function refreshFiles() {
    training.refresh();
    validation.refresh();
  }

  const parts = [title, naming, training, validation, grading, removal, withoutField];
  const node = h("section.panel.task", { "aria-labelledby": title.id }, parts);
  const { requireWorkingGrader } = audit;
  return Object.assign(node, { key, taskName, arrange, read, choose, preselect, refreshFiles, requireWorkingGrader });
}

/** Returns the `response_format` for a JSON schema. One that was pasted whole is kept as it is. */
function toResponseFormat(schema) {
  if (schema === undefined || ["json_schema", "json_object", "text"].includes(schema?.type)) return schema;
  return { type: "json_schema", json_schema: { name: "answer", schema } };
}

/** Returns the bare schema of a `response_format` that says no more than that, and any other whole. */
function fromResponseFormat(format) {
  const { name, schema, ...rest } = format?.json_schema ?? {};
  return name === "answer" && Object.values(rest).every((value) => value == null) ? schema : format;
}
