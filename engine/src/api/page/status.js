// Keeps the header and the side panel up to date with `/status`.

import { bar, byId, count, element, patch, rate } from "./dom.js";
import { get, hasLoaded } from "./server.js";

const POLL_MS = { busy: 400, otherwise: 1000 };
const STATES = { idle: "Ready", busy: "Working", unloaded: "Asleep", loading: "Loading", offline: "Offline" };

const size = (bytes) => (bytes < 2 ** 30 ? `${count(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);
const percent = (share) => (share === null ? "–" : `${Math.floor(100 * share)}%`);
const row = (name, value) => element("div", { className: "row" }, element("span", {}, name), element("b", {}, value));
const section = (title, ...rows) => element("section", {}, element("h2", {}, title), ...rows);

function job({ prompt_tokens: total, processed_tokens: done, generated_tokens: written, generated_per_second: speed }) {
  if (!written) return [row("Reading", `${count(done)} of ${count(total)}`), bar(done, total, "Prompt read")];
  return [row("Writing", [count(written), speed && rate(speed)].filter(Boolean).join(" at "))];
}

function sections({ running, waiting, memory, conversation_cache: cache, expert_cache: experts }, props) {
  const isCard = !["cpu", "reference"].includes(props.device.backend);
  return [
    section(
      "Requests",
      row("Running", `${running.length} of ${props.settings.batch}`),
      row("Queued", count(waiting)),
      running.flatMap(job),
    ),
    section(
      "Memory",
      row(isCard ? "VRAM" : "RAM", size(memory.device_bytes)),
      isCard && row("RAM", size(memory.host_bytes)),
      experts && [row("Expert hit rate", percent(experts.hit_rate)), bar(experts.hit_rate ?? 0, 1, "Expert hit rate")],
    ),
    section(
      "Conversation cache",
      row("Hit rate", percent(cache.hit_rate)),
      bar(cache.hit_rate ?? 0, 1, "Prompt tokens found in the cache"),
      row("Tokens", `${count(cache.tokens)} of ${count(cache.max_tokens)}`),
      bar(cache.tokens, cache.max_tokens, "Cache in use"),
      row("Conversations", count(cache.conversations)),
      cache.disk_bytes > 0 && row("On disk", size(cache.disk_bytes)),
    ),
    section(
      "Model",
      row("Name", props.model.name),
      row("Weights", `${props.model.quantization}${props.model.synthetic ? ", synthetic" : ""}`),
      row("Context", `${count(props.settings.max_context)} tokens`),
      row("Device", props.device.name),
    ),
  ];
}

/** What `/props` says. It is asked again after the server has been away, since another may have taken its place. */
let props = null;

/** Returns the server's state. */
async function refresh() {
  if (!props) {
    if (!(await hasLoaded())) return "loading";
    props = await get("props");
    byId("model").textContent = props.model.name;
    byId("thinking").hidden = !props.model.reasons;
    byId("attach").hidden = !props.modalities.vision;
  }
  const status = await get("status");
  patch(byId("status"), sections(status, props));
  return status.state;
}

export async function watch() {
  for (let state; ; ) {
    if (!state || !document.hidden) {
      state = await refresh().catch(() => "offline");
      if (state === "offline") props = null;
      if (document.body.dataset.state !== state) byId("state").textContent = STATES[state];
      document.body.dataset.state = state;
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS[state] ?? POLL_MS.otherwise));
  }
}
