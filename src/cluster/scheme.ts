import type { IncomingMessage } from "node:http";
import { TLSSocket } from "node:tls";

/** What the caller used, which a proxy or another node may have passed on. A caller can lie, so nothing is trusted to it. */
export function callerScheme({ headers, socket }: IncomingMessage): "http" | "https" {
  const passedOn = headers["x-forwarded-proto"]?.toString();
  return (passedOn ? /^https\b/i.test(passedOn) : socket instanceof TLSSocket) ? "https" : "http";
}
