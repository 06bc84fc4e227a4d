/** Whether a caller used HTTPS, also when its request has since come through another node. */
import type { IncomingMessage } from "node:http";
import { TLSSocket } from "node:tls";

/** What the first node said, for each request that a node has passed on and signed. */
export const passedOnOverTls = new WeakMap<IncomingMessage, boolean>();

/** Whether the caller reached its first node over TLS. */
export function cameOverTls(request: IncomingMessage): boolean {
  return passedOnOverTls.get(request) ?? request.socket instanceof TLSSocket;
}

/** This takes a proxy's word too. A caller can lie, so nothing is trusted to it. */
export function callerScheme(request: IncomingMessage): "http" | "https" {
  const fromProxy = request.headers["x-forwarded-proto"]?.toString();
  return (fromProxy ? /^https\b/i.test(fromProxy) : cameOverTls(request)) ? "https" : "http";
}
