/** Takes connections and DNS queries from a guest, with one waiting request for each, until its session ends. */
import { setTimeout as sleep } from "node:timers/promises";
import ipaddr from "ipaddr.js";
import { ints, Out } from "../guest/batch.ts";
import type { Guest } from "../guest/guest.ts";
import { POLL, SOCK } from "../guest/linux.ts";
import { GuestSocket } from "../guest/socket.ts";
import { canonical } from "./addresses.ts";
import { Connections } from "./connections.ts";
import type { Gate } from "./gate.ts";
import { NETWORK_FD } from "./guest-side.ts";
import { GuestResolver, MAX_LOOKUPS, MAX_QUERY_BYTES } from "./resolver.ts";

const SOCK_CLOEXEC = 0o2000000;
const MSG_PEEK = 2;
const SOCKADDR_IN_BYTES = 16;
const SOCKADDR_IN6_BYTES = 28;
const MAX_ACCEPTS = 32;
/** Root in the guest can break the sockets, and must not make the daemon spin. */
const RETRY_MS = 1000;

async function repeat(guest: Guest, step: () => Promise<void>): Promise<void> {
  while (!guest.channel.ended.aborted) await step().catch(() => sleep(RETRY_MS, undefined, { ref: false }));
}

function acceptConnections(guest: Guest, connections: Connections): Promise<void> {
  const fd = NETWORK_FD.listener;
  let count = 1;
  return repeat(guest, async () => {
    const attempts = await guest.run(
      "accept a connection",
      (batch) =>
        Array.from({ length: count }, (_, i) => {
          const flags = SOCK.NONBLOCK | SOCK_CLOEXEC;
          const socket = batch.call("accept4", [fd, 0, 0, flags], { fd: "session", optional: i > 0 });
          const room = [new Out(SOCKADDR_IN6_BYTES), ints(SOCKADDR_IN6_BYTES)];
          return { socket, target: batch.call("getsockname", [socket, ...room], { optional: true }) };
        }),
      { when: { fd, events: POLL.IN }, passive: true },
    );
    const accepted = attempts.filter(({ socket }) => socket.ok);
    count = Math.min(accepted.length * 2, MAX_ACCEPTS) || 1;
    for (const { socket, target } of accepted) {
      const address = canonical(ipaddr.fromByteArray([...target.output.subarray(8, 24)]).toString());
      connections.take(new GuestSocket(guest, socket.result), address, target.output.readUInt16BE(2));
    }
  });
}

function answerQueries(guest: Guest, resolver: GuestResolver): Promise<void> {
  const fd = NETWORK_FD.resolver;
  let unanswered = 0;
  let onAnswered = (): void => {};
  return repeat(guest, async () => {
    const { sender, query } = await guest.run(
      "receive a DNS query",
      (batch) => ({
        // A call has one output, so the sender is peeked at first.
        sender: batch.call("recvfrom", [fd, 0, 0, MSG_PEEK, new Out(SOCKADDR_IN_BYTES), ints(SOCKADDR_IN_BYTES)]),
        query: batch.call("recvfrom", [fd, new Out(MAX_QUERY_BYTES, { sized: true }), MAX_QUERY_BYTES, 0, 0, 0]),
      }),
      { when: { fd, events: POLL.IN }, passive: true },
    );
    const send = (reply: Buffer): Promise<unknown> =>
      guest.run("answer a DNS query", (batch) =>
        batch.call("sendto", [fd, reply, reply.length, 0, sender.output, SOCKADDR_IN_BYTES]),
      );
    resolver
      .answer(query.output.subarray(0, MAX_QUERY_BYTES), "udp")
      .then(send)
      .catch(() => {})
      .finally(() => {
        unanswered--;
        onAnswered();
      });
    if (++unanswered < MAX_LOOKUPS) return;
    await new Promise<void>((resolve) => {
      onAnswered = resolve;
    });
  });
}

export function serveNetwork(guest: Guest, gate: Gate): Connections {
  const resolver = new GuestResolver(gate);
  const connections = new Connections(gate, resolver);
  void acceptConnections(guest, connections);
  void answerQueries(guest, resolver);
  return connections;
}
