// One reply in the transcript, as text: who wrote it, and how it ended.

import { element, setText } from "./dom.js";
import { count, dotted, duration, percent, speed } from "./format.js";

export class Answer {
  #author = element("p", "author");
  #waiting = element("p", "waiting");
  #thoughts = element("p", "reasoning");
  #fold = element("details", "", element("summary", "", "Reasoning"), this.#thoughts);
  #content = element("p", "content");
  #ending = element("p", "ending");
  #timings = element("p", "timings");
  node = element(
    "li",
    "assistant",
    this.#author,
    this.#waiting,
    this.#fold,
    this.#content,
    this.#ending,
    this.#timings,
  );
  model;

  constructor(model, namesModel) {
    this.model = model;
    this.#author.textContent = namesModel ? model : "";
    this.#fold.hidden = this.#fold.open = true;
    this.wait();
  }

  get text() {
    return this.#content.textContent;
  }

  get empty() {
    return !this.text && this.#fold.hidden;
  }

  get spoken() {
    return `${this.text} ${this.#ending.textContent}`;
  }

  // Says what the first token waits for. `progress` is that of its model's load, if one is under way.
  wait(progress) {
    const loading = progress !== undefined;
    setText(
      this.#waiting,
      loading ? `Loading the model, ${percent(progress)}` : "Waiting for the first token…",
    );
  }

  add({ model, choices, timings }) {
    if (!this.model) this.#author.textContent = model; // without the monitoring token, no model is chosen
    const { delta, finish_reason: finish } = choices[0] ?? {};
    if (delta?.reasoning_content) {
      this.#fold.hidden = false;
      this.#thoughts.append(delta.reasoning_content);
    }
    if (delta?.content) this.#content.append(delta.content);
    if (finish || !this.empty) this.#waiting.remove();
    if (finish === "length") this.cutShort("Cut off at the token limit.");
    if (timings) {
      this.#timings.textContent = dotted(
        `${count(timings.predicted_n)} tokens`,
        `${speed(timings.predicted_per_second)} tok/s`,
        `first token ${duration((timings.queue_ms + timings.prompt_ms) / 1000)}`,
      );
    }
  }

  cutShort(why) {
    this.#waiting.remove();
    this.#ending.textContent = why;
  }
}
