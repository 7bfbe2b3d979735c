// The chat box: sends the conversation to /v1/chat/completions, and streams the reply into the transcript.

import { Answer } from "./answer.js";
import { ApiError } from "./api.js";
import { byId, element } from "./dom.js";
import { chunks } from "./events.js";
import { Secret } from "./secret.js";

const FOLLOW_PIXELS = 40; // a transcript scrolled further than this from its end is being read
const SERVER_ERROR = 500;
const READING_MS = 5000; // how long the server's fault is shown if no poll saw an outage

export class Chat {
  #messages = [];
  #running = null; // {controller, answer}
  #wasDown = false;
  #faultAt = Infinity; // when the shown error came, unless the request itself was at fault
  #transcript = byId("transcript");
  #input = byId("message");
  #error = byId("chat-error");
  #composer = byId("composer");
  #model = byId("chat-model");
  #stop = byId("stop");
  #key = new Secret(byId("api-key"), () => this.#composer.requestSubmit());

  constructor() {
    this.#composer.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#input.focus();
      if (!this.#running && this.#input.value.trim()) this.#send(this.#input.value);
    });
    this.#input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#composer.requestSubmit();
    });
    this.#stop.addEventListener("click", () => {
      this.#running?.controller.abort();
      this.#input.focus();
    });
    byId("clear").addEventListener("click", () => {
      this.#running?.controller.abort();
      this.#messages = [];
      this.#transcript.replaceChildren();
      this.#error.textContent = "";
    });
  }

  offer(names, first) {
    if (names.join() === [...this.#model.options].map(({ value }) => value).join()) return;
    this.#model.replaceChildren(
      ...names.map((name) => new Option(name, name, name === first, name === first)),
    );
    this.#model.hidden = names.length < 2;
  }

  // Call it with each answer of /health, and with none if there was none.
  follow(health) {
    const answer = this.#running?.answer;
    answer?.wait(health?.loading?.[answer.model]);
    const serving = health?.status === "ok";
    const blipIsOver = performance.now() - this.#faultAt > READING_MS;
    if (serving && (this.#wasDown || blipIsOver)) this.#error.textContent = "";
    this.#wasDown = !serving;
  }

  async #send(content) {
    // "New chat" replaces the list, so a turn that it cuts short ends up in the old one.
    const messages = this.#messages;
    const turn = { role: "user", content };
    const question = element("li", "user", content);
    const answer = new Answer(this.#model.value, !this.#model.hidden);
    this.#transcript.append(question, answer.node);
    this.#transcript.scrollTop = this.#transcript.scrollHeight;
    this.#input.value = this.#error.textContent = byId("spoken").textContent = "";
    this.#setRunning({ controller: new AbortController(), answer });
    let answered = false;
    try {
      answered = await this.#stream([...messages, turn], answer);
    } catch (error) {
      this.#followingEnd(() => this.#showFailure(error, answer));
    }
    this.#setRunning(null);
    if (answered || !answer.empty) {
      messages.push(turn, { role: "assistant", content: answer.text });
      if (answer.node.isConnected) byId("spoken").textContent = answer.spoken;
    } else if (this.#input.value) {
      answer.cutShort("Not answered."); // the box has the next message, so this one stays where it is
    } else if (question.isConnected) {
      question.remove();
      answer.node.remove();
      this.#input.value = content;
    }
  }

  // False if the server wants a key first.
  async #stream(messages, answer) {
    const response = await this.#key.fetch("v1/chat/completions", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ model: answer.model, messages, stream: true }),
      signal: this.#running.controller.signal,
    });
    if (response.status === 401) return false;
    if (!response.ok) throw await ApiError.from(response);
    for await (const chunk of chunks(response)) this.#followingEnd(() => answer.add(chunk));
    return true;
  }

  // A reply that has begun stays, and carries the reason itself.
  #showFailure(error, answer) {
    const lost = error instanceof TypeError;
    if (error.name === "AbortError") {
      answer.cutShort("Stopped.");
    } else if (!answer.empty) {
      answer.cutShort(`Cut off. ${lost ? "The connection was lost." : error.message}`);
    } else {
      this.#error.textContent = lost ? "Cannot reach the server." : error.message;
      this.#faultAt = error.status < SERVER_ERROR ? Infinity : performance.now();
    }
  }

  #followingEnd(change) {
    const view = this.#transcript;
    const following = view.scrollHeight - view.scrollTop - view.clientHeight < FOLLOW_PIXELS;
    change();
    if (following) view.scrollTop = view.scrollHeight;
  }

  // Stop appears beside Send, not in its place, where the second half of a double click would hit it.
  #setRunning(running) {
    this.#running = running;
    if (document.activeElement === this.#stop) this.#input.focus();
    this.#stop.hidden = !running;
    byId("send").ariaDisabled = Boolean(running);
  }
}
