import { setTimeout as sleep } from "node:timers/promises";

/** For hosts that are many times slower, such as an emulated one. */
const SLOWNESS = Number(process.env.TEST_SLOWNESS ?? 1);

/** Polls until `check` gives something truthy, and returns that. */
export async function until(check, timeoutMs = 60_000) {
  const began = Date.now();
  for (let waited = 0; waited < timeoutMs * SLOWNESS; waited = Date.now() - began) {
    const result = await check();
    if (result) return result;
    // Asking often through a long wait would take the cores from what is awaited.
    await sleep(waited < 1000 ? 25 : 100);
  }
  throw new Error(`Still not true after ${timeoutMs} ms: ${check}`);
}

/** Plain HTTP calls, so that tests of the API do not depend on an SDK. */
export class Api {
  constructor(
    public url: string,
    public key: string,
  ) {}

  /** The same daemon, with another key. */
  as(key: string) {
    return new Api(this.url, key);
  }

  fetch(method: string, path: string, body?, { headers, ...init }: RequestInit = {}) {
    const isRaw = typeof body === "string" || body instanceof Uint8Array || body?.[Symbol.asyncIterator];
    return fetch(this.url + (path.startsWith("/") ? path : `/v1/${path}`), {
      method,
      headers: { authorization: `Bearer ${this.key}`, ...headers },
      body: isRaw || body === undefined ? body : JSON.stringify(body),
      duplex: "half",
      ...init,
    });
  }

  /** Resolves to the JSON, or rejects with an error that has `status`, `code` and `message`. */
  async call(method: string, path: string, body?, init?: RequestInit) {
    const response = await this.fetch(method, path, body, init);
    const text = await response.text();
    const json = text ? JSON.parse(text) : undefined;
    if (json?.error)
      throw Object.assign(new Error(json.error.message), { status: response.status, code: json.error.code });
    return json;
  }

  get = (path: string) => this.call("GET", path);
  post = (path: string, body?) => this.call("POST", path, body);
  patch = (path: string, body) => this.call("PATCH", path, body);
  delete = (path: string) => this.call("DELETE", path);

  /** Returns the new sandbox's id. */
  create = async (body = {}) => (await this.post("sandboxes", body)).id;
  sandbox = (id: string) => this.get(`sandboxes/${id}`);
  remove = (id: string) => this.delete(`sandboxes/${id}`);
  pause = (id: string) => this.post(`sandboxes/${id}/pause?wait=true`);
  resume = (id: string, body?) => this.post(`sandboxes/${id}/resume?wait=true`, body);
  exec = (id: string, command, more = {}) => this.post(`sandboxes/${id}/exec`, { command, ...more });
  background = (id: string, command, more = {}) => this.post(`sandboxes/${id}/commands`, { command, ...more });
  write = (id: string, path: string, content) =>
    this.call("PUT", `sandboxes/${id}/files?path=${encodeURIComponent(path)}`, content);

  /** The trimmed output of a command that must succeed. */
  async sh(id: string, command, more = {}) {
    const { exitCode, stdout, stderr } = await this.exec(id, command, more);
    if (exitCode !== 0) throw new Error(`${command} exited with ${exitCode}: ${stderr}`);
    return stdout.trim();
  }

  async read(id: string, path: string) {
    const response = await this.fetch("GET", `sandboxes/${id}/files?path=${encodeURIComponent(path)}`);
    if (!response.ok) throw Object.assign(new Error(), (await response.json()).error);
    return Buffer.from(await response.arrayBuffer());
  }

  /** The record, once it has this status and no transition. */
  reaches(id: string, status: string, timeoutMs?: number) {
    return until(async () => {
      const sandbox = await this.sandbox(id);
      return sandbox.status === status && !sandbox.transition && sandbox;
    }, timeoutMs);
  }

  /** The events of a command's stream, with `data` as bytes. */
  async *events(method: string, path: string, body?, init?: RequestInit) {
    const response = await this.fetch(method, path, body, init);
    if (!response.ok) throw Object.assign(new Error(), (await response.json()).error);
    let partial = "";
    for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
      const lines = (partial + text).split("\n");
      partial = lines.pop();
      for (const event of lines.filter(Boolean).map((line) => JSON.parse(line))) {
        yield event.data === undefined ? event : { ...event, data: Buffer.from(event.data, "base64") };
      }
    }
  }
}
