/** What no Linux would send. Real guests are in test/egress.test.ts. */
import fc from "fast-check";
import { afterEach, expect, test, vi } from "vitest";
import { MAX_CONNECTIONS } from "./connections.ts";
import { Gateway } from "./gateway.ts";
import { MAX_HELD_BYTES, MIN_READ_BYTES } from "./guest-end.ts";
import { OWN_ADDRESS } from "./guest-side.ts";
import { addressBytes, offerOptions, parsePacket, parseSegment, TCP_FLAG, tcpPacket } from "./packets.ts";
import { TICK_MS } from "./tcp.ts";

const { SYN, ACK, RST, FIN } = TCP_FLAG;
const [own, server] = [OWN_ADDRESS, "198.51.100.11"].map(addressBytes);
/** Sequence numbers wrap after the first bytes. */
const FIRST = 2 ** 32 - 10;
const turn = () => new Promise(setImmediate);

afterEach(() => vi.unstubAllGlobals());

/** A gateway whose far ends all accept, and take nothing that they are sent. */
function scripted() {
  const rig = { answers: new Map(), ends: [], received: [], closed: [] };
  const card = {
    listen: (listener) => Object.assign(rig, { deliver: listener }),
    whenFree: (callback) => callback(),
    send(bytes) {
      const packet = parsePacket(bytes);
      rig.answers.set(packet.farPort, parseSegment(packet));
    },
  };
  const add = (_target, onGone) => ({
    dial: async () => undefined,
    attach: (end) => rig.ends.push(end),
    onData: (bytes) => rig.received.push(bytes),
    onClose: (orderly) => [rig.closed.push(orderly), onGone()],
    ...{ reset: onGone, onEnd() {}, onRoom() {} },
  });
  const guest = { channel: { card, noteUse() {} }, run: async () => ({}) };
  new Gateway(guest, { add }, { answer: async (query) => query }).serve();

  /** Positions count from each side's SYN. */
  const starts = new Map();
  rig.packet = (port, { at = 1, acked = 1, flags = ACK, window = 0xffff, options }, data = Buffer.of()) => {
    const header = { sequence: FIRST + at, ack: (starts.get(port) ?? 0) + acked, flags, window, options };
    return tcpPacket({ far: own, farPort: port, guest: server, guestPort: 80 }, header, [data]);
  };
  rig.send = (...args) => rig.deliver(rig.packet(...args));
  rig.open = async (count) => {
    for (let port = 0; port < count; port++) rig.send(port, { at: 0, flags: SYN, options: offerOptions(1460, 7) });
    await turn();
    for (const [port, { sequence }] of rig.answers) starts.set(port, sequence);
    for (const port of starts.keys()) rig.send(port, {});
    return rig;
  };
  return rig;
}

test("every connection can send each way, and together they hold a bounded sum if nothing is taken", async () => {
  const { ends, send, received } = await scripted().open(MAX_CONNECTIONS);
  const bytes = Buffer.alloc(8000);
  let queued = 0;
  for (const [port, end] of ends.entries()) {
    for (let room = MIN_READ_BYTES; room > 0; ) {
      const part = bytes.subarray(0, Math.max(room, MIN_READ_BYTES));
      queued += part.length;
      room = end.send(part);
    }
    send(port, {}, bytes);
    send(port, { at: 1 + bytes.length }, bytes);
  }
  for (const held of [queued, received.reduce((sum, { length }) => sum + length, 0)]) {
    expect(held).toBeGreaterThan(MAX_CONNECTIONS * MIN_READ_BYTES);
    expect(held).toBeLessThan(MAX_HELD_BYTES * 0.7);
  }
  expect(ends).toHaveLength(MAX_CONNECTIONS);
});

test("the far end gets the guest's bytes once and in order, however they are cut, repeated and shuffled", async () => {
  const whole = Buffer.from(Array.from({ length: 60 }, (_, i) => i));
  const property = fc.asyncProperty(fc.array(fc.tuple(fc.nat(30), fc.nat(30))), async (pieces) => {
    const { send, received } = await scripted().open(1);
    for (const [from, length] of [...pieces, [0, 60]]) send(0, { at: 1 + from }, whole.subarray(from, from + length));
    expect(Buffer.concat(received)).toEqual(whole);
  });
  await fc.assert(property, { seed: 5, numRuns: 100 });
});

test("whatever a guest sends, the gateway carries on", async () => {
  const near = fc.oneof(fc.nat(8), fc.integer());
  const flags = fc.oneof(fc.constantFrom(ACK, ACK, ACK | FIN), fc.nat(63));
  const options = fc.constantFrom(0, 4, 40).chain((length) => fc.uint8Array({ minLength: length, maxLength: length }));
  const header = fc.record({ at: near, acked: near, flags, window: fc.nat(0xffff), options: options.map(Buffer.from) });
  const edits = fc.array(fc.tuple(fc.nat(40), fc.oneof(fc.constantFrom(1, 8, 17), fc.nat(255))), { maxLength: 2 });
  const step = fc.tuple(header, fc.uint8Array({ maxLength: 3 }), edits, fc.nat(400), fc.boolean());
  const property = fc.asyncProperty(fc.array(step), async (steps) => {
    const { ends, packet, deliver, send, received } = await scripted().open(2);
    ends[0].send(Buffer.from("four"));
    ends[0].end();
    for (const [fields, data, changes, length, waits] of steps) {
      const bytes = packet(0, fields, data);
      // The port stays, so that no packet is of the other connection.
      for (const [at, byte] of changes) if (at !== 21) bytes[at] = byte;
      deliver(bytes.subarray(0, length));
      if (waits) await turn();
    }
    send(1, {}, Buffer.from("fine"));
    expect(`${received.at(-1)}`).toBe("fine");
  });
  await fc.assert(property, { seed: 5, numRuns: 300 });
});

test("a guest that stays silent is given up on, but not one that only has no room", async () => {
  const timers = [];
  vi.stubGlobal("setTimeout", (callback) => timers.push(callback) && { unref() {} });
  const { ends, send, answers, closed } = await scripted().open(2);
  send(1, { window: 0 });
  for (const end of ends) end.send(Buffer.from("news"));
  await turn();
  for (let ms = 0; ms < 600_000; ms += TICK_MS) {
    for (const callback of timers.splice(0)) callback();
    if (answers.delete(1)) send(1, { window: 0 });
  }
  expect([closed, answers.get(0).flags & RST]).toEqual([[false], RST]);
  send(1, {});
  await turn();
  expect(`${answers.get(1).data}`).toBe("news");
});
