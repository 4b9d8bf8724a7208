// A job's hyperparameters. The commonest have a field each, and the others are typed as name=value.

import { HYPERPARAMETER_LABELS } from "../lib/wording.js";
import { checkbox, field, select } from "../components/forms.js";
import { FieldError } from "../components/problems.js";
import { numberField, parseValue, textField, textOf } from "./field_types.js";

const COMMON = ["max_steps", "batch_size", "learning_rate"];
const SAMPLING = ["group_size", "max_completion_tokens", "review_every", "max_staleness"];
const BASE_BITS = [
  ["", "As they are"],
  ["8", "8 bits"],
  ["4", "4 bits (QLoRA)"],
];

/** Returns the `fields` and the `pauseOnAlarm` box, with functions to `read()` and `choose(hyperparameters)`. */
export function hyperparameterFields(supervised, maxRank) {
  const numbers = [...COMMON, ...SAMPLING].map((name) => [
    name,
    numberField(HYPERPARAMETER_LABELS[name], `setting.${name}`),
  ]);
  const baseBits = select(BASE_BITS, { "data-param": "setting.base_bits" });
  const baseWeights = field("Base weights", baseBits, "Fewer bits fit a larger model, and train more slowly.");
  baseWeights.read = () => Number(baseBits.value) || undefined;
  baseWeights.choose = (bits) => (baseBits.value = bits < 16 ? bits : "");
  const ownFields = new Map([...numbers, ["base_bits", baseWeights]]);
  const others = textField("Other hyperparameters", "other_settings", {
    placeholder: "recipe=dapo lora_rank=32",
    hint: maxRank && `lora_rank may be up to ${maxRank}.`,
  });
  const pauseOnAlarm = checkbox("Pause on an alarm", { checked: true });
  const hasField = (name) => ownFields.has(name) && !ownFields.get(name).hidden;

  function showMethod() {
    for (const part of [pauseOnAlarm, ...SAMPLING.map((name) => ownFields.get(name))]) part.hidden = supervised();
  }

  function readOthers() {
    const values = {};
    const refuse = (problem) => new FieldError(others.control, problem);
    for (const pair of textOf(others).match(/\S+/g) ?? []) {
      const [, name, text] = pair.match(/^(\w+)=(.+)/) ?? [];
      if (!name) throw refuse(`write “${pair}” as name=value.`);
      if (Object.hasOwn(values, name)) throw refuse(`“${pair}” sets the same thing as an earlier pair. Keep one.`);
      if (hasField(name) && textOf(ownFields.get(name)))
        throw refuse(`“${HYPERPARAMETER_LABELS[name]}” is filled in too. Set it in one place.`);
      values[name] = parseValue(text);
    }
    if (values.pause_on_alarm && !pauseOnAlarm.control.checked)
      throw refuse("this names alarms to pause on, but “Pause on an alarm” is off. Turn it on, or remove them.");
    return values;
  }

  function read() {
    const shown = [...ownFields].filter(([name]) => hasField(name)).map(([name, part]) => [name, part.read()]);
    const pause = !supervised() && pauseOnAlarm.control.checked;
    return { ...Object.fromEntries(shown), ...(pause && { pause_on_alarm: true }), ...readOthers() };
  }

  function choose({ pause_on_alarm: alarms = false, ...values }) {
    for (const [name, part] of ownFields) part.choose(hasField(name) ? values[name] : null);
    if (!supervised()) pauseOnAlarm.control.checked = alarms === true || alarms.length > 0;
    const pairs = Object.entries(values).filter(([name]) => !hasField(name));
    if (alarms.length > 0) pairs.push(["pause_on_alarm", alarms.join(",")]);
    others.choose(pairs.map((pair) => pair.join("=")).join(" "));
  }

  /** Returns a function that gives the parameter of the field in which a hyperparameter is set at present. */
  function fieldFinder() {
    const typed = textOf(others).match(/\w+(?==)/g) ?? [];
    return (name) => {
      if (typed.includes(name)) return `other_settings.${name}`;
      if (name === "n_epochs") return "setting.max_steps"; // the job is too long, which a number of steps mends
      return hasField(name) ? `setting.${name}` : `other_settings.${name}`;
    };
  }

  return { fields: [...ownFields.values(), others], pauseOnAlarm, showMethod, read, choose, fieldFinder };
}
