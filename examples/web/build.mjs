// Builds a static folder that any host can serve: node build.mjs [MODEL.onnx [FOLDER]]
import { createHash } from "node:crypto";
import { mkdirSync, readFileSync, realpathSync, rmSync, writeFileSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";

const here = dirname(fileURLToPath(import.meta.url));
const OWN = ["index.html", "style.css", "manifest.json", "icon.png", "page.js", "form.js", "model.js", "picture.js",
  "keeping.js", "worker.js"];
// Some hosts omit a folder called node_modules, or do not know the extension .mjs, so these files are renamed.
const RUNTIME = {
  "node_modules/onnxruntime-web/dist/ort.wasm.bundle.min.mjs": "runtime.js",
  "node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.wasm": "runtime.wasm",
};
const BUNDLED = "bundled-model.onnx";
const digest = (...contents) => contents.reduce((hash, own) => hash.update(own), createHash("sha256")).digest("hex");

function build(model, folder = join(here, "dist")) {
  const files = Object.fromEntries(OWN.map((name) => [name, readFileSync(join(here, name))]));
  const edit = (name, from, to) => (files[name] = files[name].toString().replaceAll(from, to));
  for (const [path, name] of Object.entries(RUNTIME)) {
    files[name] = readFileSync(join(here, path));
    for (const script of ["model.js", "worker.js"]) edit(script, path, name);
  }
  if (model) {
    files[BUNDLED] = readFileSync(model);
    if (!files[BUNDLED].includes('{"version": ')) throw new Error(`${model} is not a file that consilience export wrote.`);
    edit("keeping.js", "BUNDLED = null", `BUNDLED = { path: "${BUNDLED}", digest: "${digest(files[BUNDLED])}" }`);
    edit("worker.js", "FILES = [", `FILES = ["${BUNDLED}", `);
  }
  edit("worker.js", "VERSION = null", `VERSION = "${digest(...Object.values(files))}"`);
  mkdirSync(folder, { recursive: true });
  if (realpathSync(folder) === realpathSync(here)) throw new Error("The built files would replace their sources. Give another folder.");
  rmSync(join(folder, BUNDLED), { force: true });
  for (const [name, content] of Object.entries(files)) writeFileSync(join(folder, name), content);
  console.log(`Built ${folder}, ${model ? "with" : "without"} a model. Serve it over HTTPS, or on localhost.`);
}

try {
  // npm runs this script in the package's folder, and passes the user's working directory in INIT_CWD.
  build(...process.argv.slice(2).map((path) => path && resolve(process.env.INIT_CWD ?? ".", path)));
} catch (error) {
  console.error(`Nothing was built: ${error.message}`);
  process.exitCode = 1;
}
