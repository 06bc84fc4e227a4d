/**
 * Takes connections and DNS queries from a guest that was saved before machines had a network card. Its kernel completes
 * each handshake by itself, on a listener among its own programs, so a failure can only be passed on as a reset.
 */
import { setTimeout as sleep } from "node:timers/promises";
import { ints, Out } from "../guest/batch.ts";
import type { Guest } from "../guest/guest.ts";
import { POLL, SOCK } from "../guest/linux.ts";
import { GuestSocket } from "../guest/socket.ts";
import { ASSURED_CONNECTIONS, type Connections } from "./connections.ts";
import { NETWORK_FD } from "./guest-side.ts";
import { type Endpoint, endpointOf } from "./packets.ts";
import { type GuestResolver, MAX_LOOKUPS, MAX_QUERY_BYTES } from "./resolver.ts";

const SOCK_CLOEXEC = 0o2000000;
const SOCKADDR_IN6_BYTES = 28;
const MAX_ACCEPTS = 32;
const MSG_PEEK = 2;
const SOCKADDR_IN_BYTES = 16;
/** Root in the guest can break the sockets, and must not make the daemon spin. */
const RETRY_MS = 1000;

async function repeat(guest: Guest, step: () => Promise<void>): Promise<void> {
  while (!guest.channel.ended.aborted) await step().catch(() => sleep(RETRY_MS, undefined, { ref: false }));
}

async function carry(socket: GuestSocket, target: Endpoint, connections: Connections): Promise<void> {
  const reset = (wakes: boolean): void => {
    if (wakes) socket.wake();
    socket.destroy();
  };
  socket.on("error", () => {});
  const connection = connections.add(target);
  const failure = connection ? await connection.dial() : "denied";
  const listener = connection?.attach({
    send: (bytes) => (socket.write(bytes) ? socket.writableHighWaterMark - socket.writableLength : 0),
    end: () => socket.end().wake(),
    reset,
  });
  if (!listener) return reset(failure !== "denied");
  socket.on("data", (bytes: Buffer) => {
    socket.pause();
    listener.onData(bytes, () => socket.resume());
  });
  socket.on("end", () => listener.onEnd()).on("drain", () => listener.onRoom());
  socket.on("close", () => listener.onClose(socket.readableEnded && socket.writableFinished));
}

/** Returns a step that waits for connections and takes them. */
function acceptor(guest: Guest, connections: Connections): () => Promise<void> {
  const fd = NETWORK_FD.listener;
  let count = 1;
  return async () => {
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
      const endpoint = endpointOf(target.output.subarray(8, 24), target.output.readUInt16BE(2));
      void carry(new GuestSocket(guest, socket.result), endpoint, connections);
    }
  };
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

export function serveThroughAgent(guest: Guest, connections: Connections, resolver: GuestResolver): void {
  // Its agent looks at every connection in every turn of its loop.
  connections.limit = ASSURED_CONNECTIONS;
  void repeat(guest, acceptor(guest, connections));
  void answerQueries(guest, resolver);
}
