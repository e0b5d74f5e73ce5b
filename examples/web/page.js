// Builds a form from a model's description, and shows its answer. Names only ever become text, never markup.
import { open } from "./model.js";

const SHOWN_CLASSES = 5;
const $ = (id) => document.getElementById(id);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
let model, state, nextState, rows, turn = Promise.resolve();

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function control(source, at) {
  if (source.states && at === 0) {
    return make("select", {}, new Option("(missing)", ""), ...source.states.map((name, code) => new Option(name, code)));
  }
  const example = source.example[at] ?? 0;
  return make("input", { type: "number", step: "any", placeholder: `e.g. ${Number(example.toPrecision(3))}` });
}

function group(source) {
  const labels = source.fields.map((field, at) => {
    const input = Object.assign(control(source, at), { ariaLabel: `${source.name} ${field}` });
    return make("label", {}, field === source.name ? "" : String(field), input);
  });
  return make("fieldset", {}, make("legend", {}, source.name), ...labels, make("output", {}));
}

async function show() {
  const groups = [...$("sources").children], { classes, sources } = model.about;
  const readings = groups.map((fields) => [...fields.querySelectorAll("input, select")].map((c) => parseFloat(c.value)));
  const { probability, fault, suspect, state: after } = await model.run(readings, state);
  const ranked = classes.map((_, at) => at).sort((a, b) => probability[b] - probability[a]).slice(0, SHOWN_CLASSES);
  const given = readings.map((values) => !values.every(Number.isNaN));
  nextState = after;
  $("decision").textContent = given.includes(true) || state ? classes[ranked[0]] : "No reading yet";
  $("suspect").textContent = suspect === null ? "No source is suspect." : `Suspect: ${sources[suspect].name}`;
  $("row").textContent = `Row ${rows}`;
  $("classes").replaceChildren(...ranked.flatMap((at) => [
    make("span", {}, String(classes[at])),
    make("progress", { value: probability[at] }),
    make("span", {}, percent(probability[at])),
  ]));
  groups.forEach((fields, at) => {
    // A source that may fail has some chance of a fault whenever it is heard, and none when it is left out.
    const ignored = given[at] && fault[at] === 0 && sources[at].usually_sound < 1;
    const note = ignored ? "Left out: incomplete, or unlike any reading in training." : `Chance of a fault: ${percent(fault[at])}`;
    fields.querySelector("output").textContent = given[at] ? note : "Missing";
    fields.classList.toggle("suspect", at === suspect || ignored);
  });
}

// A session runs one thing at a time, so each change waits for the one before.
function inTurn(change) {
  turn = turn.then(change).then(show).then(() => "", (error) => error.message).then((text) => ($("problem").textContent = text));
}

$("file").addEventListener("change", ({ target: { files: [file] } }) => file && inTurn(async () => {
  document.querySelector("main").hidden = true;
  [model, state, rows] = [await open(new Uint8Array(await file.arrayBuffer())), null, 1];
  $("sources").replaceChildren(...model.about.sources.map(group));
  $("time").hidden = !model.about.state_size;
  document.querySelector("main").hidden = false;
}));
$("sources").addEventListener("input", () => inTurn(() => {}));
$("advance").addEventListener("click", () => inTurn(() => ([state, rows] = [nextState, rows + 1])));
$("restart").addEventListener("click", () => inTurn(() => ([state, rows] = [null, 1])));
