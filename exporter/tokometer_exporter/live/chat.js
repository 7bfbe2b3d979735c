// The chat box: streams /v1/chat/completions into the transcript, as text.

import { byId, element } from "./dom.js";
import { count, duration, speed } from "./format.js";
import { Secret } from "./secret.js";

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the answer did.");
}

async function refusal(response) {
  const body = await response.json().catch(() => null);
  return new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

class Answer {
  #thoughts = element("p", "reasoning");
  #fold = element("details", "", element("summary", "", "Reasoning"), this.#thoughts);
  #content = element("p", "content");
  #timings = element("p", "timings");
  node = element("li", "assistant", this.#fold, this.#content, this.#timings);

  constructor() {
    this.#fold.hidden = this.#fold.open = true;
  }

  get text() {
    return this.#content.textContent;
  }

  get empty() {
    return !this.text && this.#fold.hidden;
  }

  add({ choices, timings }) {
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    if (reasoning) {
      this.#fold.hidden = false;
      this.#thoughts.append(reasoning);
    }
    if (content) this.#content.append(content);
    if (timings) {
      this.#timings.textContent = [
        `${count(timings.predicted_n)} tokens`,
        `${speed(timings.predicted_per_second)} tok/s`,
        `first token ${duration((timings.queue_ms + timings.prompt_ms) / 1000)}`,
      ].join(" · ");
    }
  }
}

export class Chat {
  #messages = [];
  #running = null;
  #transcript = byId("transcript");
  #input = byId("message");
  #error = byId("chat-error");
  #composer = byId("composer");
  #model = byId("chat-model");
  #key = new Secret(byId("api-key"), () => this.#composer.requestSubmit());

  constructor() {
    this.#composer.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#running && this.#input.value.trim()) this.#send(this.#input.value);
    });
    this.#input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#composer.requestSubmit();
    });
    byId("stop").addEventListener("click", () => this.#running?.abort());
    byId("clear").addEventListener("click", () => {
      this.#running?.abort();
      this.#messages = [];
      this.#transcript.replaceChildren();
      this.#error.textContent = "";
    });
  }

  offer(names, first) {
    if (names.join() === [...this.#model.options].map(({ value }) => value).join()) return;
    this.#model.replaceChildren(...names.map((name) => new Option(name, name, name === first, name === first)));
    this.#model.hidden = names.length < 2;
  }

  async #send(content) {
    // "New chat" replaces the list, so a turn that it cuts short ends up in the old one.
    const messages = this.#messages;
    const turn = { role: "user", content };
    const question = element("li", "user", content);
    const answer = new Answer();
    this.#transcript.append(question, answer.node);
    this.#transcript.scrollTop = this.#transcript.scrollHeight;
    this.#input.value = this.#error.textContent = "";
    this.#setRunning(new AbortController());
    let answered = false;
    try {
      answered = await this.#stream([...messages, turn], answer);
    } catch (error) {
      if (error.name !== "AbortError") {
        this.#error.textContent = error instanceof TypeError ? "Cannot reach the server." : error.message;
      }
    }
    this.#setRunning(null);
    if (answered || !answer.empty) {
      messages.push(turn, { role: "assistant", content: answer.text });
    } else {
      question.remove();
      answer.node.remove();
      this.#input.value ||= content;
    }
  }

  // False if the server wants a key first.
  async #stream(messages, answer) {
    const response = await this.#key.fetch("v1/chat/completions", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ model: this.#model.value, messages, stream: true }),
      signal: this.#running.signal,
    });
    if (response.status === 401) return false;
    if (!response.ok) throw await refusal(response);
    for await (const chunk of chunks(response)) {
      const view = this.#transcript;
      const following = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
      answer.add(chunk);
      if (following) view.scrollTop = view.scrollHeight;
    }
    return true;
  }

  #setRunning(controller) {
    this.#running = controller;
    byId("send").hidden = Boolean(controller);
    byId("stop").hidden = !controller;
  }
}
