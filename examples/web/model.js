// Opens an exported fusion and runs it. This file does not touch the page.
import { download } from "./keeping.js";

const AGAIN = "Export the model again, and copy the whole file.";
let runtime;

async function loadRuntime() {
  const subject = "ONNX Runtime, which runs the model,";
  const wasmBinary = await download("./node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.wasm", subject);
  const ort = await import("./node_modules/onnxruntime-web/dist/ort.wasm.bundle.min.mjs").catch(() => {
    throw new Error(`${subject} could not be downloaded. Check the connection, and reload the page.`);
  });
  Object.assign(ort.env.wasm, { numThreads: 1, wasmBinary });
  return ort;
}

// onnxruntime-web does not show a file's metadata, so it is read from the bytes, which are a protocol buffer.
function* fields(bytes) {
  let at = 0;
  const number = () => {
    let value = 0;
    for (let scale = 1; at < bytes.length; scale *= 128) {
      value += (bytes[at] & 127) * scale;
      if (bytes[at++] < 128) break;
    }
    return value;
  };
  while (at < bytes.length) {
    const tag = number(), size = number();
    if (tag % 8 === 2) yield [Math.floor(tag / 8), bytes.subarray(at, (at += size))];
  }
}

function description(bytes) {
  const METADATA = 14, KEY = 1, VALUE = 2, text = (part) => new TextDecoder().decode(part);
  for (const [field, content] of fields(bytes)) {
    const entry = field === METADATA ? new Map(fields(content)) : new Map();
    if (entry.has(KEY) && text(entry.get(KEY)) === "consilience") {
      try {
        return JSON.parse(text(entry.get(VALUE)));
      } catch {
        break;
      }
    }
  }
  throw new Error(`This is not a file that consilience export wrote, or it is damaged. ${AGAIN}`);
}

export async function open(bytes) {
  const about = description(bytes), ort = (runtime ??= await loadRuntime());
  const session = await ort.InferenceSession.create(bytes).catch((error) => {
    const cause = /no available backend/.test(error?.message)
      ? "ONNX Runtime could not start. Reload the page, or try a newer browser."
      : `This model is damaged, or too large for this device. ${AGAIN}`;
    throw new Error(cause, { cause: error });
  });
  const shapes = [
    ...about.sources.map((source) => [source.name, [source.fields.length]]),
    ...(about.organs ?? []).map((organ) => [organ.name, [about.side, about.side, 3]]),
    ...(about.state_size ? [["state", [about.state_size]], ["elapsed", [1]]] : []),
  ];

  // `given` maps the names of some inputs to their values. Other inputs are missing, and an omitted state is the
  // initial one.
  async function outputsFor(given) {
    const inputs = shapes.map(([name, shape]) => {
      const values = new Float32Array(shape.reduce((size, length) => size * length));
      if (given.get(name)) values.set(given.get(name));
      else if (!(about.state_size && name === "state")) values.fill(NaN);
      return [name, new ort.Tensor("float32", values, [1, ...shape])];
    });
    const outputs = await session.run(Object.fromEntries(inputs));
    return Object.fromEntries(Object.entries(outputs).map(([name, tensor]) => [name, [...tensor.data]]));
  }

  // Returns the graph's outputs, the indices of the `suspect` and the `disagreeing` sources, and whether any reading
  // affected the answer.
  async function run(given) {
    const outputs = await outputsFor(given), { fault } = outputs;
    const withoutReadings = await outputsFor(new Map(about.state_size ? [["state", given.get("state")]] : []));
    const answer = about.classes ? "probability" : "estimate";
    const hasEvidence = outputs[answer].some((value, at) => !Object.is(value, withoutReadings[answer][at]));
    const excessFaults = about.sources.map(({ usually_sound: sound = 1 }, at) => (sound > 0 ? 1 - (1 - fault[at]) / sound : 0));
    const alarms = excessFaults.map((excess, at) => (fault[at] > about.sources[at].suspect_above + 1e-6 ? excess : 0));
    const most = Math.max(...alarms);
    const disagreeing = about.state_size ? [] : [...excessFaults.keys()].filter((at) => excessFaults[at] > 0.5);
    return { ...outputs, hasEvidence, suspect: most > 0 ? alarms.indexOf(most) : null, disagreeing };
  }
  return { about, run, close: () => session.release() };
}
