import { Duplex } from "node:stream";
import { expect, test } from "vitest";
import { Channel, MAX_UNREAD_BYTES } from "./channel.ts";
import { encodeFrame, MAX_CHUNK, Op } from "./wire.ts";

test("an agent that answers requests without reading them loses its session", async () => {
  const deaf = new Duplex({ read() {}, write() {} });
  const channel = new Channel();
  channel.attach(deaf);
  channel.release();
  const body = [Buffer.alloc(MAX_CHUNK)];
  const flood = async () => {
    for (let id = 1; id < (2 * MAX_UNREAD_BYTES) / MAX_CHUNK; id++) {
      const answered = channel.request({ op: Op.write, body });
      deaf.push(encodeFrame(id, { op: 0 }));
      await answered;
    }
  };
  await expect(flood()).rejects.toMatchObject({ code: "guest_error", message: expect.stringContaining("unread") });
});
