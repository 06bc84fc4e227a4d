/** Takes connections and DNS queries from a guest until its session ends. */
import type { Guest } from "../guest/guest.ts";
import { Connections } from "./connections.ts";
import type { Gate } from "./gate.ts";
import { Gateway } from "./gateway.ts";
import { serveThroughAgent } from "./older-guests.ts";
import { GuestResolver } from "./resolver.ts";

export function serveNetwork(guest: Guest, gate: Gate): Connections {
  const resolver = new GuestResolver(gate);
  const connections = new Connections(gate, resolver);
  guest.channel.ended.addEventListener("abort", () => connections.resetAll());
  if (guest.channel.card.exists) new Gateway(guest, connections, resolver).serve();
  else serveThroughAgent(guest, connections, resolver);
  return connections;
}
