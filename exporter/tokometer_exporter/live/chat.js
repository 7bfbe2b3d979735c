// The chat box: sends the conversation to /v1/chat/completions, and streams the reply into the transcript.

import { Answer } from "./answer.js";
import { ApiError } from "./api.js";
import { byId, element, setText } from "./dom.js";
import { chunks } from "./events.js";
import { ModelMenu } from "./menu.js";
import { Pictures } from "./pictures.js";
import { Secret } from "./secret.js";

const FOLLOW_PIXELS = 40; // a transcript scrolled further than this from its end is being read
const SERVER_ERROR = 500;
const READING_MS = 5000; // how long the server's fault is shown if no poll saw an outage

// A turn as the API takes it. One without pictures is plain text, which every chat template reads.
function messageOf({ role, text, pictures = [] }, withPictures) {
  if (!withPictures || !pictures.length) return { role, content: text };
  const content = pictures.map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
  if (text.trim()) content.push({ type: "text", text });
  return { role, content };
}

export class Chat {
  #turns = []; // {role, text, pictures}
  #running = null; // {controller, answer}
  #wasDown = false;
  #faultAt = Infinity; // when the shown error came, unless the request itself was at fault
  #panel = byId("chat");
  #transcript = byId("transcript");
  #input = byId("message");
  #error = byId("chat-error");
  #composer = byId("composer");
  #stop = byId("stop");
  #key = new Secret(byId("api-key"), () => {
    this.#models.ask();
    this.#composer.requestSubmit();
  });
  #models = new ModelMenu(this.#key, () => this.#showLimits());
  #pictures = new Pictures(
    this.#panel,
    (why) => this.#complain(why),
    () => this.#showLimits(),
  );

  constructor() {
    this.#composer.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#input.focus();
      if (this.#drafted && !this.#held && !this.#pictures.reading) this.#send();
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
      this.#turns = [];
      this.#transcript.replaceChildren();
      this.#error.textContent = "";
      this.#showLimits();
    });
  }

  // Call it with each answer of /v1/stats.
  offer(stats) {
    if (!this.#panel.hidden) this.#models.follow(stats);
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

  get #drafted() {
    return Boolean(this.#input.value.trim() || this.#pictures.all.length);
  }

  // Nothing can be sent now.
  get #held() {
    const unreadable = !this.#models.readsPictures && this.#pictures.all.length > 0;
    return Boolean(this.#running) || this.#models.noneCanChat || unreadable;
  }

  // Says what the chosen model cannot do.
  #showLimits() {
    let limit = "";
    let advice = "";
    if (this.#models.noneCanChat) {
      limit = "None of this server's models can chat.";
    } else if (!this.#models.readsPictures) {
      limit = "This model reads no pictures.";
      const hasEarlier = this.#turns.some(({ pictures }) => pictures?.length);
      if (this.#pictures.all.length) advice = " Remove them to send the message.";
      else if (hasEarlier) advice = " It gets only this chat's text.";
    }
    setText(byId("chat-note"), limit + advice);
    this.#pictures.refuse(limit && `Nothing was attached. ${limit}`);
    byId("send").ariaDisabled = this.#held;
  }

  #complain(why) {
    this.#error.textContent = why;
    this.#faultAt = Infinity;
  }

  async #send() {
    // "New chat" replaces the list, so a turn that it cuts short ends up in the old one.
    const turns = this.#turns;
    const turn = { role: "user", text: this.#input.value, pictures: this.#pictures.all };
    this.#pictures.clear();
    const question = element("li", "user", ...turn.pictures, turn.text);
    const answer = new Answer(this.#models.chosen, this.#models.hasSeveral);
    this.#transcript.append(question, answer.node);
    this.#transcript.scrollTop = this.#transcript.scrollHeight;
    this.#input.value = this.#error.textContent = byId("spoken").textContent = "";
    this.#setRunning({ controller: new AbortController(), answer });
    let answered = false;
    try {
      answered = await this.#stream([...turns, turn], answer);
    } catch (error) {
      this.#followingEnd(() => this.#showFailure(error, answer));
    }
    this.#setRunning(null);
    if (answered || !answer.empty) {
      turns.push(turn, { role: "assistant", text: answer.text });
      if (answer.node.isConnected) byId("spoken").textContent = answer.spoken;
    } else if (this.#input.value || this.#pictures.all.length) {
      answer.cutShort("Not answered."); // the box has the next message, so this one stays where it is
    } else if (question.isConnected) {
      question.remove();
      answer.node.remove();
      this.#input.value = turn.text;
      for (const picture of turn.pictures) this.#pictures.add(picture);
    }
  }

  // False if the server wants a key first.
  async #stream(turns, answer) {
    const messages = turns.map((turn) => messageOf(turn, this.#models.readsPictures));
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
    this.#showLimits();
  }
}
