// One thing that is read again from time to time, with never two reads under way.

export class Feed {
  #read;
  #show;
  #fail;
  #isEmpty;
  #turn = null; // the last read, until it has both ended and rested

  constructor({ read, show, fail, isEmpty = () => false }) {
    this.#read = read;
    this.#show = show;
    this.#fail = fail;
    this.#isEmpty = isEmpty;
  }

  // Reads, unless the last read began less than `seconds` ago.
  // After a failure or an empty answer, the rest is `retrySeconds`.
  async refresh(seconds, retrySeconds) {
    if (this.#turn) return;
    const turn = (this.#turn = Symbol());
    const rest = sleep(seconds);
    const [{ status, value, reason }] = await Promise.allSettled([this.#read()]);
    if (this.#turn !== turn) return;
    const failed = status === "rejected";
    (failed || this.#isEmpty(value) ? sleep(retrySeconds) : rest).then(() => {
      if (this.#turn === turn) this.reset();
    });
    if (failed) this.#fail(reason);
    else this.#show(value);
  }

  // The question has changed: an answer on its way is dropped, and the next refresh reads at once.
  reset() {
    this.#turn = null;
  }
}

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));
