// Opens an exported fusion and runs it. Nothing here knows of the page.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

ort.env.wasm.numThreads = 1;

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
    if (entry.has(KEY) && text(entry.get(KEY)) === "consilience") return JSON.parse(text(entry.get(VALUE)));
  }
  throw new Error("This is not a file that consilience export wrote.");
}

const row = (values) => new ort.Tensor("float32", Float32Array.from(values), [1, values.length]);

export async function open(bytes) {
  const about = description(bytes), session = await ort.InferenceSession.create(bytes);

  // `readings` has one array of numbers for each source, with NaN where missing. Only a model over time has a `state`.
  async function run(readings, state) {
    const inputs = Object.fromEntries(about.sources.map((source, at) => [source.name, row(readings[at])]));
    if (about.state_size) Object.assign(inputs, { state: row(state ?? Array(about.state_size).fill(0)), elapsed: row([NaN]) });
    const outputs = await session.run(inputs), fault = [...outputs.fault.data];
    const doubts = about.sources.map((source, at) =>
      fault[at] > source.suspect_above + 1e-6 ? 1 - (1 - fault[at]) / source.usually_sound : 0);
    const most = Math.max(...doubts);
    return {
      probability: [...outputs.probability.data],
      fault,
      suspect: most > 0 ? doubts.indexOf(most) : null,
      state: outputs.next_state?.data,
    };
  }
  return { about, run };
}
