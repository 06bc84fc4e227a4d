/** How nodes talk to each other: each request is signed with a secret from their shared database. */

import { createHmac } from "node:crypto";
import * as http from "node:http";
import * as https from "node:https";
import type { Duplex } from "node:stream";
import { pipeline } from "node:stream/promises";
import { sameSecret } from "../accounts/keys.ts";
import { splice } from "../async/splice.ts";
import { messageOf, TorporError } from "../schema/errors.ts";
import { cameOverTls, passedOnOverTls } from "./scheme.ts";

const HEADER = "x-torpor-link";
const VALID_MS = 300_000;
const CONNECT_MS = 3000;
const HOP_BY_HOP = ["connection", "keep-alive", "expect"];

export interface Peer {
  id: string;
  url: string | null;
}

/** What a node signs about a request, besides its method and URL. */
interface Claim {
  hops: number;
  at: number;
  overTls: boolean;
}

export class Link {
  readonly #secret: string;
  // Idle connections are dropped before the peer would drop them, so none is cut as it is reused.
  readonly #agents = {
    "http:": new http.Agent({ keepAlive: true, timeout: 60_000 }),
    "https:": new https.Agent({ keepAlive: true, timeout: 60_000 }),
  };
  readonly #open = new Map<http.ClientRequest | Duplex, string>();

  constructor(secret: string) {
    this.#secret = secret;
  }

  /** How many nodes a request has come through: 0 if it is from outside. The header goes no further. */
  hopsOf(request: http.IncomingMessage): number {
    const header = String(request.headers[HEADER] ?? "");
    const raw = request.rawHeaders.findIndex((name, i) => i % 2 === 0 && name.toLowerCase() === HEADER);
    if (raw < 0) return 0;
    request.rawHeaders[raw + 1] = "";
    delete request.headersDistinct[HEADER];
    delete request.headers[HEADER];
    const [hops = 0, at = 0, tls] = header.split(".").map(Number);
    const claim = { hops, at, overTls: tls === 1 };
    if (!(Math.abs(Date.now() - at) < VALID_MS && sameSecret(header, this.#sign(request, claim)))) return 0;
    passedOnOverTls.set(request, claim.overTls);
    return hops;
  }

  request(
    peer: Peer,
    { method, url, headers }: Pick<http.IncomingMessage, "method" | "url" | "headers">,
    hops: number,
    overTls = false,
  ): http.ClientRequest {
    const base = new URL(peer.url ?? "");
    const protocol = base.protocol === "https:" ? "https:" : "http:";
    // Trailers are not passed on, and Node throws if they are announced for a message that cannot have any.
    const dropped = ["trailer", ...(headers.upgrade ? [] : HOP_BY_HOP)];
    const kept = Object.entries(headers).filter(([name]) => !dropped.includes(name));
    const claim = { hops: hops + 1, at: Date.now(), overTls };
    const request = (protocol === "https:" ? https : http).request(base, {
      ...{ method, path: url, agent: this.#agents[protocol], servername: base.hostname },
      headers: { ...Object.fromEntries(kept), [HEADER]: this.#sign({ method, url }, claim) },
    });
    const timer = setTimeout(
      () => request.socket?.connecting && request.destroy(new Error("it does not answer")),
      CONNECT_MS,
    );
    this.#track(request, peer);
    return request.on("close", () => clearTimeout(timer));
  }

  /** Sends the request, and resolves to the peer's answer. */
  async exchange(peer: Peer, request: http.ClientRequest): Promise<http.IncomingMessage> {
    return new Promise((resolve, reject) => {
      request.on("response", resolve).on("error", (cause) => {
        reject(new TorporError("unavailable", `Node ${peer.id} cannot be reached: ${messageOf(cause)}.`, { cause }));
      });
    });
  }

  /** Passes a request on and streams the answer back. It throws only while nothing has been sent to the caller. */
  async forward(
    peer: Peer,
    request: http.IncomingMessage,
    response: http.ServerResponse,
    hops: number,
    body?: string,
  ): Promise<void> {
    const onward = this.request(peer, request, hops, cameOverTls(request));
    response.on("close", () => response.writableFinished || onward.destroy());
    if (body === undefined) request.pipe(onward);
    else {
      onward.removeHeader("transfer-encoding");
      onward.setHeader("content-length", Buffer.byteLength(body)).end(body);
    }
    const answer = await this.exchange(peer, onward);
    response.writeHead(answer.statusCode ?? 502, answer.rawHeaders);
    if (!answer.headers["content-length"]) response.flushHeaders();
    await pipeline(answer, response).catch(() => {});
    // An upload that was refused early is not sent on.
    if (!request.complete) {
      request.unpipe(onward).resume();
      onward.destroy();
    }
  }

  /** Passes an upgrade on, and then joins the two connections. */
  forwardUpgrade(peer: Peer, request: http.IncomingMessage, socket: Duplex, head: Buffer, hops: number): void {
    const onward = this.request(peer, request, hops, cameOverTls(request)).on("error", () => socket.destroy());
    socket.on("close", () => onward.destroy());
    const sendHead = ({ statusCode, statusMessage, rawHeaders }: http.IncomingMessage, skip: string): void => {
      const lines = rawHeaders.flatMap((name, i) =>
        i % 2 || name.toLowerCase() === skip ? [] : [`${name}: ${rawHeaders[i + 1]}\r\n`],
      );
      socket.write(`HTTP/1.1 ${statusCode} ${statusMessage}\r\n${lines.join("")}\r\n`, "latin1");
    };
    onward.on("response", (answer) => {
      sendHead(answer, "transfer-encoding");
      pipeline(answer, socket).catch(() => {});
    });
    onward.on("upgrade", (answer, far, farHead) => {
      sendHead(answer, "");
      socket.write(farHead);
      far.setTimeout(0).write(head);
      far.allowHalfOpen = true;
      this.#track(far, peer);
      splice(socket, far);
    });
    onward.end();
  }

  /** Cuts what is still open to nodes that are gone, which no packet may ever tell. */
  cutUnless(wanted: (nodeId: string) => boolean): void {
    for (const [connection, nodeId] of this.#open)
      if (!wanted(nodeId)) connection.destroy(new Error("it has been lost"));
  }

  close(): void {
    this.cutUnless(() => false);
    for (const agent of Object.values(this.#agents)) agent.destroy();
  }

  #track(connection: http.ClientRequest | Duplex, peer: Peer): void {
    this.#open.set(connection, peer.id);
    connection.once("close", () => this.#open.delete(connection));
  }

  #sign({ method, url }: Pick<http.IncomingMessage, "method" | "url">, { hops, at, overTls }: Claim): string {
    const claim = `${hops}.${at}.${Number(overTls)}`;
    return `${claim}.${createHmac("sha256", this.#secret).update(`${claim} ${method} ${url}`).digest("base64url")}`;
  }
}
