/** The host names of ports: `PORT-ID.` before any domain. */
import type { IncomingMessage } from "node:http";
import { isIP } from "node:net";
import { TorporError } from "../errors.ts";
import type { Core } from "../sandboxes/core.ts";

export interface PortAddress {
  id: string;
  port: number;
}

export function addressOf(host: string | undefined): PortAddress | undefined {
  const [, port, id] = /^(\d+)-(sbx[a-z0-9]{16})(?:[.:]|$)/.exec(host?.toLowerCase() ?? "") ?? [];
  return id ? { id, port: Number(port) } : undefined;
}

export function isSecure({ settings }: Core): boolean {
  return /^https:/i.test(settings.portUrl ?? "");
}

/** `request` is a call to the API. Without the setting, the URL has the port number that its caller reached us on. */
export function portOrigin(core: Core, request: IncomingMessage, id: string, port: number): string {
  const { host } = request.headers;
  const reached = (URL.canParse(`http://${host}`) && new URL(`http://${host}`).port) || request.socket.localPort;
  const base = new URL(core.settings.portUrl ?? `http://localhost:${reached}`);
  if (isIP(base.hostname.replace(/^\[|\]$/g, ""))) {
    throw new TorporError("conflict", "TORPOR_PORT_URL must have a host name, since each port gets a name under it.");
  }
  return `${base.protocol}//${port}-${id}.${base.host.replace(/^\*\./, "")}`;
}
