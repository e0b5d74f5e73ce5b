// Caches the model and the app on the device. build.mjs fills in the model that is bundled with the app.
const BUNDLED = null;
const KEY = new URL("kept-model", import.meta.url).href;

const modelCache = () => caches.open("models");

// Returns the name and bytes of the model that the user opened last, unless the app has come with a new one since.
export async function lastModel() {
  const kept = await globalThis.caches?.match(KEY).catch(() => null);
  if (kept && kept.headers.get("Beside") === (BUNDLED?.digest ?? "none")) {
    return { name: decodeURIComponent(kept.headers.get("Name")), bytes: new Uint8Array(await kept.arrayBuffer()) };
  }
  return BUNDLED && { name: null, bytes: await download(BUNDLED.path, "The model") };
}

export async function keepModel({ name, bytes }) {
  const headers = { Name: encodeURIComponent(name), Beside: BUNDLED?.digest ?? "none" };
  await (await modelCache()).put(KEY, new Response(bytes, { headers }));
}

export const forgetModel = async () => globalThis.caches && (await modelCache()).delete(KEY);

// Resolves once the app can start with no network.
export async function keepApp() {
  const registration = await navigator.serviceWorker.register("worker.js"), worker = registration.installing;
  navigator.storage?.persist?.();
  if (registration.active) return;
  await new Promise((resolve, reject) => {
    navigator.serviceWorker.ready.then(resolve);
    worker?.addEventListener("statechange", () => worker.state === "redundant" && reject(new Error()));
  });
}

export async function download(path, subject) {
  try {
    const response = await fetch(path);
    if (!response.ok) throw new Error(response.statusText);
    return new Uint8Array(await response.arrayBuffer());
  } catch {
    throw new Error(`${subject} could not be downloaded. Check the connection, and reload the page.`);
  }
}
