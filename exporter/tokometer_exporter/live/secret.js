// A key or token, and the form that asks for it after a 401. It is kept only as long as the tab.
export class Secret {
  #form;
  #value = "";

  constructor(form, onEntered) {
    this.#form = form;
    this.#withStorage((storage) => (this.#value = storage.getItem(form.id) ?? ""));
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#value = form.querySelector("input").value.trim();
      this.#withStorage((storage) => storage.setItem(form.id, this.#value));
      form.reset();
      form.hidden = true;
      onEntered?.();
    });
  }

  // fetch(), with the secret.
  fetchQuietly(path, options = {}) {
    const headers = { ...options.headers, ...(this.#value && { Authorization: `Bearer ${this.#value}` }) };
    return fetch(path, { ...options, headers, cache: "no-store" });
  }

  // The same, and a 401 brings up the form.
  async fetch(path, options = {}) {
    const sent = this.#value;
    const response = await this.fetchQuietly(path, options);
    if (sent === this.#value) this.#ask(response.status === 401);
    return response;
  }

  #ask(refused) {
    const appears = refused && this.#form.hidden;
    this.#form.hidden = !refused;
    if (!appears) return;
    this.#form.querySelector(".error").textContent = this.#value ? "The server refused that one." : "";
    this.#form.querySelector("input").focus();
  }

  #withStorage(use) {
    try {
      use(sessionStorage);
    } catch {
      // A browser that blocks storage asks again after a reload.
    }
  }
}
