// Builds the page from a model's description, and shows its answer.
import { fieldsOf, make, readingsIn } from "./form.js";
import { forgetModel, keepApp, keepModel, lastModel } from "./keeping.js";
import { open } from "./model.js";
import { middleOf } from "./picture.js";

const SHOWN_CLASSES = 5, SHOWN_SPECIES = 10;
const $ = (id) => document.getElementById(id);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const ranked = (probability) => [...probability.keys()].sort((a, b) => probability[b] - probability[a]);
const isRefused = (answer) => answer.recognised?.[0] === 0;
// `typed` maps a source's index to its form fields. `vectors` maps an organ's source to the embedding of its picture,
// and `guesses` to the class that this picture alone suggests.
let model, typed, vectors, guesses, recording, cacheRound = 0, queue = Promise.resolve();

// An ONNX session runs one call at a time, so changes are queued.
function enqueue(change, busy = "") {
  queue = queue.then(async () => {
    $("busy").textContent = busy;
    $("problem").textContent = "";
    // The model blocks the page while it runs, so let the browser draw the status first.
    if (busy) await new Promise((resolve) => setTimeout(resolve, 50));
    for (const step of [change, show]) {
      try {
        await step();
      } catch (error) {
        $("problem").textContent = error.message ?? "The model could not run. Close other tabs, and reload the page.";
      }
    }
    $("busy").textContent = "";
  });
}

function onFile(input, use, busy) {
  input.addEventListener("change", () => {
    const [file] = input.files;
    // Without this, choosing the same file again would fire no event.
    input.value = "";
    if (file) enqueue(() => use(file), busy);
  });
  return input;
}

function cardOf(organ) {
  const { side, classes } = model.about;
  const canvas = make("canvas", { width: side, height: side, role: "img", ariaLabel: `The middle of the ${organ.name}` });
  const output = make("output", {}), remove = make("button", { type: "button", ariaLabel: `Remove ${organ.name}` }, "Remove");
  function clear() {
    vectors.delete(organ.source);
    guesses.delete(organ.source);
    canvas.hidden = remove.hidden = true;
    output.textContent = "No picture";
  }
  async function look(file) {
    clear();
    const { square, pixels } = await middleOf(file, model.about);
    const alone = await model.run(new Map([[organ.name, pixels]])), [best] = ranked(alone.probability);
    vectors.set(organ.source, alone[organ.vector]);
    guesses.set(organ.source, best);
    canvas.getContext("2d").putImageData(square, 0, 0);
    canvas.hidden = remove.hidden = false;
    output.textContent = isRefused(alone) ? "Unlike every training picture" : `${classes[best]}, ${percent(alone.probability[best])}`;
  }
  const buttons = ["Camera", "File"].map((text) => {
    const input = make("input", { type: "file", accept: "image/*", ariaLabel: `${organ.name} ${text.toLowerCase()}` });
    if (text === "Camera") input.setAttribute("capture", "environment");
    return make("label", { className: "button" }, text, onFile(input, look, "Looking at the picture…"));
  });
  remove.addEventListener("click", () => enqueue(clear));
  clear();
  return make("fieldset", {}, make("legend", {}, organ.name), canvas, output, make("p", {}, ...buttons, remove));
}

async function use({ name, bytes }) {
  model = await open(bytes);
  const { sources, organs = [], state_size } = model.about;
  // In a model of pictures, the vectors come from the image reader, so they get no form fields.
  const asked = [...sources.entries()].filter(([, { kind }]) => !(organs.length && ["Features", "Embedding"].includes(kind)));
  typed = new Map(asked.map(([at, source]) => [at, fieldsOf(source)]));
  vectors = new Map();
  guesses = new Map();
  recording = { row: 1 };
  $("organs").replaceChildren(...organs.map(cardOf));
  $("sources").replaceChildren(...typed.values());
  $("name").textContent = name === null ? "" : `The model is ${name}.`;
  $("time").hidden = !state_size;
  $("forget").hidden = name === null;
  document.querySelector("main").classList.toggle("pictures", organs.length > 0);
  document.querySelector("main").hidden = false;
}

async function close() {
  document.querySelector("main").hidden = true;
  $("name").textContent = $("offline").textContent = "";
  await model?.close();
  model = null;
}

// Caches the app and the model in the background, and reports when they are ready for use offline.
function keep(opened) {
  const notKept = isSecureContext
    ? "It could not be kept for use offline. Check the connection and the free space, and reload."
    : "To work offline, this page must be served over HTTPS.";
  const round = ++cacheRound;
  Promise.all([keepApp(), opened && keepModel(opened)])
    .then(() => (model ? "Ready to work offline." : ""), () => notKept)
    .then((text) => round === cacheRound && ($("offline").textContent = text));
}

const picturesDiffer = () => new Set(guesses.values()).size > 1;

// Returns the headline, a remark, and whether to list the classes.
function verdict(answer, { given, unreadable }) {
  const { classes, organs, level } = model.about, digits = ([value]) => Number(value.toPrecision(5));
  if (unreadable) return ["No decision", "Correct the marked field."];
  if (!answer.hasEvidence && !recording.hasEvidence) {
    if (given) return ["No decision", "Every reading is incomplete, or unlike those in training."];
    return organs ? ["No picture yet", "Fill the middle of the picture with the plant."] : ["No reading yet", ""];
  }
  if (isRefused(answer)) {
    return [organs ? "No such plant is known" : "No decision", "This is unlike all that the model has seen. Nearest are:", true];
  }
  if (!classes) return [digits(answer.estimate), `From ${digits(answer.lower)} to ${digits(answer.upper)}, at ${100 * level}%.`];
  const remark = picturesDiffer() ? "The pictures suggest different species. Check that they show the same plant." : "";
  return [classes[ranked(answer.probability)[0]], remark, true];
}

async function show() {
  if (!model) return;
  const { classes, sources, organs, state_size } = model.about, given = new Map(vectors);
  let unreadable = false;
  for (const [at, fields] of typed) {
    const values = readingsIn(fields);
    if (values.includes(null)) unreadable = true;
    else if (!values.every(Number.isNaN)) given.set(sources[at].name, values);
  }
  const answer = await model.run(state_size ? new Map([...given, ["state", recording.state]]) : given);
  const { probability, fault, suspect } = answer, [decision, remark, isListed] = verdict(answer, { given: given.size, unreadable });
  const nameOf = (at) => organs?.find((organ) => organ.source === sources[at].name)?.name ?? sources[at].name;
  const others = answer.disagreeing.filter((at) => at !== suspect).map(nameOf);
  recording.next = { row: recording.row + 1, state: answer.next_state, hasEvidence: recording.hasEvidence || answer.hasEvidence };
  $("advance").disabled = unreadable;
  $("row").textContent = `Row ${recording.row}`;
  $("decision").textContent = String(decision);
  $("remark").textContent = remark;
  $("suspect").textContent = suspect !== null ? `Suspect: ${nameOf(suspect)}` : others.length || organs || !answer.hasEvidence ? "" : "No source is suspect.";
  $("disagreeing").textContent = others.length ? `Disagrees with the others: ${others.join(", ")}` : "";
  // If every picture contradicts the others, there is no majority by which to blame one.
  $("suspect").hidden = $("disagreeing").hidden = picturesDiffer() && others.length + (suspect !== null) >= guesses.size;
  const listed = isListed ? ranked(probability).slice(0, organs ? SHOWN_SPECIES : SHOWN_CLASSES) : [];
  $("classes").replaceChildren(...listed.flatMap((at) => [
    make("span", {}, String(classes[at])),
    make("progress", { value: probability[at] }),
    make("span", {}, percent(probability[at])),
  ]));
  for (const [at, fields] of typed) {
    // A source that can fail has a fault above 0 whenever its reading is used, so a fault of 0 means that it was
    // ignored.
    const isGiven = given.has(sources[at].name);
    const ignored = isGiven && (!answer.hasEvidence || (fault[at] === 0 && sources[at].usually_sound < 1));
    const note = ignored ? "Left out: incomplete, or unlike any reading in training." : `Chance of a fault: ${percent(fault[at])}`;
    fields.querySelector("output").textContent = isGiven ? note : "Missing";
    fields.classList.toggle("suspect", at === suspect || ignored);
  }
}

async function start() {
  await close();
  const last = await lastModel();
  $("forget").hidden = !last?.name;
  if (last) await use(last);
  else $("name").textContent = "Open a file that consilience export wrote.";
  keep();
}

onFile($("file"), async (file) => {
  await close();
  const opened = { name: file.name, bytes: new Uint8Array(await file.arrayBuffer()) };
  await use(opened);
  keep(opened);
}, "Opening the model…");
$("forget").addEventListener("click", () => enqueue(() => forgetModel().then(start)));
$("sources").addEventListener("input", () => enqueue(() => {}));
$("advance").addEventListener("click", () => enqueue(() => (recording = recording.next)));
$("restart").addEventListener("click", () => enqueue(() => (recording = { row: 1 })));
enqueue(start, "Loading…");
