// Reads the server's JSON routes.

const TIMEOUT_MS = 5000;

// The server answered, with an error.
export class ApiError extends Error {
  constructor(status, { message, code } = {}) {
    super(message ?? `The server answered ${status}.`);
    this.status = status;
    this.code = code;
  }

  static async from(response) {
    const body = await response.json().catch(() => null);
    return new ApiError(response.status, body?.error);
  }
}

export class Api {
  #token;

  constructor(token) {
    this.#token = token;
  }

  // An empty parameter is left out.
  async read(path, parameters = {}, timeout = TIMEOUT_MS) {
    const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
    const signal = AbortSignal.timeout(timeout);
    const response = await this.#token.fetch(query ? `${path}?${query}` : path, { signal });
    if (!response.ok) throw await ApiError.from(response);
    return response.json();
  }

  // It needs no token, and its 503 carries the reason, so the status is not checked.
  async health() {
    const response = await fetch("health", { signal: AbortSignal.timeout(TIMEOUT_MS), cache: "no-store" });
    return response.json();
  }
}
