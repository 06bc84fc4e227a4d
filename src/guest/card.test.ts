import { Duplex } from "node:stream";
import fc from "fast-check";
import { expect, test } from "vitest";
import { Card, MAX_UNSENT_BYTES } from "./card.ts";

function plugged({ takes = true } = {}) {
  const written = [];
  const write = (bytes, _encoding, done) => written.push(bytes) && takes && done();
  const socket = new Duplex({ read() {}, write });
  const card = new Card();
  card.plug(socket);
  return { card, socket, written };
}

test("packets arrive whole however their frames are split, and after the rest of a frame that was cut", async () => {
  const packets = fc.array(fc.uint8Array({ minLength: 1, maxLength: 100 }).map(Buffer.from), { minLength: 1 });
  const property = fc.asyncProperty(
    packets,
    fc.uint8Array(),
    fc.integer({ min: 1, max: 60 }),
    async (sent, rest, step) => {
      const { card, socket, written } = plugged();
      for (const packet of sent) card.send(packet);
      card.release();
      const heard = [];
      card.listen((packet) => heard.push(packet));
      const bytes = Buffer.concat([rest, ...written]);
      for (let at = 0; at < bytes.length; at += step) socket.push(bytes.subarray(at, at + step));
      await new Promise(setImmediate);
      expect(heard).toEqual(sent);
    },
  );
  await fc.assert(property, { seed: 5, numRuns: 300 });
});

test("nothing leaves while it is held, and a bounded sum waits for a guest that takes nothing", async () => {
  const { card, written } = plugged({ takes: false });
  const packet = Buffer.alloc(30_000);
  for (let sent = 0; sent < 2 * MAX_UNSENT_BYTES; sent += packet.length) card.send(packet);
  await new Promise(setImmediate);
  expect(written).toEqual([]);
  card.release();
  expect(written[0].length / MAX_UNSENT_BYTES).toBeCloseTo(1, 1);
});
