// The service worker, which caches the app's files so that it starts offline. build.mjs fills in the version.
const VERSION = null;
const FILES = ["./", "style.css", "manifest.json", "icon.png", "page.js", "form.js", "model.js", "picture.js", "keeping.js",
  "node_modules/onnxruntime-web/dist/ort.wasm.bundle.min.mjs",
  "node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.wasm"];
const PREFIX = `app ${registration.scope} `, CACHE = PREFIX + VERSION;
const ADDRESSES = FILES.map((path) => new URL(path, registration.scope).href);

addEventListener("install", (event) => event.waitUntil((async () => {
  const cache = await caches.open(CACHE);
  await cache.addAll(ADDRESSES.map((address) => new Request(address, { cache: "no-cache" })));
  await skipWaiting();
})()));

addEventListener("activate", (event) => event.waitUntil((async () => {
  for (const name of await caches.keys()) if (name.startsWith(PREFIX) && name !== CACHE) await caches.delete(name);
  await clients.claim();
})()));

addEventListener("fetch", (event) => {
  const address = event.request.url.replace(/(index\.html)?([?#].*)?$/, "");
  if (!ADDRESSES.includes(address)) return;
  const kept = () => caches.match(address, { cacheName: CACHE, ignoreVary: true });
  // A built app is served from the cache first. The unbuilt sources are fetched first, since they may have been edited.
  event.respondWith(VERSION ? kept().then((found) => found ?? fetch(event.request)) : fetch(event.request).catch(kept));
});
