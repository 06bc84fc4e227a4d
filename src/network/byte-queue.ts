import { compact } from "../guest/socket.ts";

/** Chunks are joined up to this size, since each costs memory besides its bytes. */
const JOINED_BYTES = 4096;

/** Bytes that are added at the back and dropped from the front. It holds a few times its length at most. */
export class ByteQueue {
  length = 0;
  readonly #chunks: Buffer[] = [];

  push(bytes: Buffer): void {
    const last = this.#chunks.at(-1);
    if (last && last.length + bytes.length <= JOINED_BYTES) this.#chunks.splice(-1, 1, Buffer.concat([last, bytes]));
    else this.#chunks.push(bytes);
    this.length += bytes.length;
  }

  drop(count: number): void {
    const chunks = this.#chunks;
    this.length -= count;
    let left = count;
    while (chunks[0] && chunks[0].length <= left) left -= chunks.shift()?.length ?? 0;
    if (chunks[0] && left > 0) chunks[0] = compact(chunks[0].subarray(left));
  }

  slice(from: number, to: number): Buffer[] {
    const parts: Buffer[] = [];
    let at = 0;
    for (const chunk of this.#chunks) {
      if (at >= to) break;
      if (at + chunk.length > from) parts.push(chunk.subarray(Math.max(from - at, 0), to - at));
      at += chunk.length;
    }
    return parts;
  }
}
