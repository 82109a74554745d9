// Shows one question and its answer.

import { bar, copyButton, count, element, patch, rate } from "./dom.js";
import { thumbnail } from "./images.js";
import { markdown } from "./markdown.js";

const ENDINGS = { length: "Cut off at the limit of tokens", stopped: "Stopped" };

function rates({ predicted_n, predicted_per_second, prompt_n, prompt_per_second, cache_n }) {
  const tokens = (number, speed) => `${count(number)} token${number === 1 ? "" : "s"}${speed ? ` at ${rate(speed)}` : ""}`;
  const cached = cache_n > 0 ? `, ${count(cache_n)} cached` : "";
  return [`Wrote ${tokens(predicted_n, predicted_per_second)}`, `Read ${tokens(prompt_n, prompt_per_second)}${cached}`];
}

function waiting(progress) {
  if (!progress) return [element("span", { className: "pulse" }, "Waiting for the model")];
  const { processed, total } = progress;
  return [bar(processed, total, "Prompt read"), element("span", {}, `Reading: ${count(processed)} of ${count(total)} tokens`)];
}

/**
 * `turn` has `question`, `images`, `reasoning` and `content`, and in time `progress`, `timings`, `error` and `ending`.
 * Returns its element, and a function that brings that up to date.
 */
export function view(turn, { retry, edit }) {
  const summary = element("summary");
  const thought = element("div", { dir: "auto" });
  const reasoning = element("details", { className: "reasoning" }, summary, thought);
  const content = element("div", { className: "content" });
  const error = element("p", { className: "error", role: "alert" });
  const notes = element("div", { className: "notes" });
  const action = (name, onclick) => element("button", { className: "quiet last-only", onclick }, name);
  const actions = element("div", {}, copyButton(() => turn.content), action("Retry", retry), action("Edit", edit));
  const answer = element("div", { className: "answer" }, reasoning, content, error, element("footer", {}, notes, actions));

  function update() {
    const isRunning = !turn.ending;
    const isThinking = isRunning && !turn.content;
    answer.ariaBusy = isRunning;
    reasoning.hidden = !turn.reasoning;
    summary.textContent = isThinking ? "Thinking" : "Reasoning";
    summary.classList.toggle("pulse", isThinking);
    if (thought.textContent !== turn.reasoning) thought.textContent = turn.reasoning;
    patch(content, markdown(turn.content));
    error.hidden = !turn.error;
    error.textContent = turn.error ?? "";
    const texts = [ENDINGS[turn.ending], ...(turn.timings ? rates(turn.timings) : [])].filter(Boolean);
    patch(notes, isThinking && !turn.reasoning ? waiting(turn.progress) : texts.map((text) => element("span", {}, text)));
    actions.hidden = isRunning;
  }

  update();
  const images = element("div", { className: "images" }, (turn.images ?? []).map(thumbnail));
  const question = turn.question && element("div", { className: "question", dir: "auto" }, turn.question);
  return [element("article", {}, images, question, answer), update];
}
