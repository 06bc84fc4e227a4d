import { expect, test, vi } from "vitest";
import { GuestSocket } from "./socket.ts";

test("single bytes that wait for a reader keep none of what they came with", async () => {
  const frame = Buffer.alloc(64 * 1024);
  const run = async () => ({ output: frame.subarray(0, 1) });
  const socket = new GuestSocket({ channel: { ended: new AbortController().signal }, run, close() {} }, 3);
  socket.read(0);
  await vi.waitFor(() => expect(socket.readableLength).toBe(socket.readableHighWaterMark), { timeout: 60_000 });
  const held = [...socket.readableBuffer].reduce((sum, chunk) => sum + (chunk?.buffer.byteLength ?? 0), 0);
  expect(held).toBe(16 * 1024);
  socket.destroy();
});
