// A job's tasks. With only one, the page does not speak of tasks at all.

import { h } from "../lib/dom.js";
import { announceChange, compositeControl, setValues, valuesOf } from "../components/form_drafts.js";
import { actionButton } from "../components/forms.js";
import { note } from "../components/widgets.js";
import { taskEditor } from "./task_editor.js";

const MAX_TASKS = 8;

/** Returns a composite control whose `read()` gives each task that the method uses. An only task has no `name`. */
export async function taskList({ supervised, signal }) {
  const tasks = [];
  let restoring = null; // a draft's values, until there is an editor for each
  let loading;
  const addButton = actionButton("Add a task", add);
  const adding = h("div.add-task", addButton, note("One model can learn several datasets, each with its own grader."));
  const node = h("div", adding);
  const inUse = () => (supervised() ? tasks.slice(0, 1) : tasks);

  function arrange() {
    for (const [index, task] of tasks.entries()) {
      task.hidden = !inUse().includes(task);
      task.arrange(index + 1, inUse().length);
    }
    adding.hidden = supervised() || tasks.length >= MAX_TASKS;
  }

  async function resize(count) {
    const build = () => taskEditor({ supervised, signal, onRemove: remove });
    const added = await Promise.all(Array.from({ length: count - tasks.length }, build));
    adding.before(...added);
    tasks.push(...added);
    for (const task of tasks.splice(count)) task.remove();
    arrange();
  }

  async function add() {
    await resize(tasks.length + 1);
    announceChange(node);
    tasks.at(-1).querySelector("input").focus();
  }

  function remove(task) {
    tasks.splice(tasks.indexOf(task), 1);
    task.remove();
    arrange();
    announceChange(node);
    addButton.focus();
  }

  async function restore(values) {
    restoring = values;
    await resize(values.length);
    tasks.forEach((task, index) => setValues(task, values[index]));
    restoring = null;
    arrange();
  }

  async function choose(listed) {
    await resize(listed.length);
    tasks.forEach((task, index) => task.choose(listed[index]));
    arrange();
  }

  function showMethod() {
    arrange();
    for (const task of tasks) task.refreshFiles();
  }

  function read() {
    const bodies = [];
    for (const task of inUse()) bodies.push(task.read(bodies.map(({ name }) => name)));
    return bodies;
  }

  await resize(1);
  compositeControl(node, "Tasks", {
    get: () => restoring ?? tasks.map(valuesOf),
    set: (values) => (loading = restore(values)),
  });
  return Object.assign(node, {
    read,
    choose,
    showMethod,
    loaded: () => loading,
    preselect: (choices) => tasks[0].preselect(choices),
    keys: () => inUse().map((task) => ({ key: task.key, name: task.taskName() })),
    requireWorkingGraders: () => supervised() || tasks.forEach((task) => task.requireWorkingGrader()),
  });
}
