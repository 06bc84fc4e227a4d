/** The host names of ports: `PORT-ID.` before any domain. */

import type { IncomingMessage } from "node:http";
import { cameOverTls } from "../../cluster/scheme.ts";
import type { Uses } from "../http/services.ts";

export interface PortAddress {
  id: string;
  port: number;
}

export function addressOf(host: string | undefined): PortAddress | undefined {
  const [, port, id] = /^(\d+)-(sbx[a-z0-9]{16})(?:[.:]|$)/.exec(host?.toLowerCase() ?? "") ?? [];
  return id ? { id, port: Number(port) } : undefined;
}

/** Whether its caller used HTTPS, to the daemon itself or to a proxy in front. */
export function isSecure({ settings }: Uses<"settings">, request: IncomingMessage): boolean {
  return cameOverTls(request) || /^https:/i.test(settings.portUrl ?? "");
}

/** `request` is a call to the API. Without the setting, the URL has the port number that its caller reached us on. */
export function portBase({ settings }: Uses<"settings">, request: IncomingMessage): URL {
  const { headers, socket } = request;
  if (settings.portUrl) return new URL(settings.portUrl.replace("//*.", "//"));
  const overTls = cameOverTls(request) && URL.parse(`https://${headers.host}`);
  return overTls || new URL(`http://localhost:${URL.parse(`http://${headers.host}`)?.port || socket.localPort}`);
}

export function portOrigin(services: Uses<"settings">, request: IncomingMessage, id: string, port: number): string {
  const { protocol, host } = portBase(services, request);
  return `${protocol}//${port}-${id}.${host}`;
}
