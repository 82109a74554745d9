// The conversation: sends messages, and keeps them for as long as the tab lives.

import { byId } from "./dom.js";
import { images, setImages } from "./images.js";
import { chat } from "./server.js";
import { watch } from "./status.js";
import { view } from "./turn.js";

/** The view follows a reply unless the reader has scrolled further than this from its end. */
const FOLLOW_PIXELS = 60;

const [message, scroller, options] = ["message", "scroller", "options"].map(byId);
const saved = JSON.parse(sessionStorage.getItem("chat")) ?? {};
const turns = saved.turns ?? [];
/** Stops the reply that is being written, if there is one. */
let running = null;

const chosen = () => Object.fromEntries(new FormData(options));

function save() {
  try {
    sessionStorage.setItem("chat", JSON.stringify({ turns, options: chosen() }));
  } catch {
    // Beyond the browser's quota, a reload starts a new chat rather than an outdated one.
    sessionStorage.removeItem("chat");
  }
}

function show(turn) {
  const [node, update] = view(turn, { retry: () => ask(takeBack()), edit: () => draft(takeBack()) });
  byId("turns").append(node);
  scroller.scrollTop = scroller.scrollHeight;
  return () => {
    const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
    update();
    if (follows) scroller.scrollTop = scroller.scrollHeight;
  };
}

/** Removes the last turn, and returns it. */
function takeBack() {
  byId("turns").lastChild.remove();
  return turns.pop();
}

/** Puts a turn's question before what has been typed. */
function draft(turn) {
  setImages([...(turn.images ?? []), ...images()]);
  message.value = [turn.question, message.value].filter(Boolean).join("\n\n");
  fit();
  message.focus();
}

function fit() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

function userMessage({ question, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question };
}

/** The request for the last turn. Earlier ones that got no answer are left out, so that a refusal does not repeat. */
function fields() {
  const { system, temperature, effort } = chosen();
  const history = turns.filter((turn) => turn.content).flatMap(({ reasoning, content, ...turn }) => [
    userMessage(turn),
    { role: "assistant", content, ...(reasoning && { reasoning_content: reasoning }) },
  ]);
  const opening = system.trim() ? [{ role: "system", content: system }] : [];
  return {
    messages: [...opening, ...history, userMessage(turns.at(-1))],
    ...(temperature && { temperature: Number(temperature) }),
    ...(effort && { reasoning_effort: effort }),
  };
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

async function ask({ question, images }) {
  const turn = { question, images, reasoning: "", content: "" };
  turns.push(turn);
  const update = show(turn);
  setRunning(new AbortController());
  let frame, finish;
  try {
    for await (const { choices, prompt_progress, timings } of chat(fields(), running.signal)) {
      const { delta, finish_reason } = choices[0] ?? {};
      turn.reasoning += delta?.reasoning_content ?? "";
      turn.content += delta?.content ?? "";
      turn.progress = prompt_progress ?? turn.progress;
      turn.timings = timings;
      finish = finish_reason ?? finish;
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(update);
    }
  } catch (error) {
    // `fetch` tells of a lost connection with a TypeError.
    if (!running.signal.aborted) turn.error = error instanceof TypeError ? "The server cannot be reached." : error.message;
  }
  turn.ending = finish ?? (turn.error ? "error" : "stopped");
  setRunning(null);
  update();
  save();
}

function togglePanel(isOpen) {
  byId("toggle").ariaExpanded = isOpen;
  byId("toggle").textContent = isOpen ? "Chat" : "Status";
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || !(message.value.trim() || images().length)) return;
  ask({ question: message.value, images: images() });
  setImages([]);
  message.value = "";
  fit();
};
message.oninput = fit;
message.onkeydown = (event) => {
  // A phone's keyboard has no Shift-Enter, so there Enter makes a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
byId("clear").onclick = () => {
  running?.abort();
  while (turns.length) takeBack();
  togglePanel(false);
  message.focus();
};
byId("toggle").onclick = () => togglePanel(byId("toggle").ariaExpanded !== "true");
options.onsubmit = (event) => event.preventDefault();
addEventListener("pagehide", save);

byId("base-url").textContent = new URL("v1", location.href);
Object.entries(saved.options ?? {}).forEach(([name, value]) => (options.elements[name].value = value));
for (const turn of turns) {
  turn.ending ??= "stopped";
  show(turn);
}
watch();
