/** How the chunks of a delta are compressed. These calls block, so they run in a worker. */
import { deflateRawSync, inflateRawSync } from "node:zlib";
import { compressSync, uncompressSync } from "lz4-napi";

export interface Codec {
  /** What a delta file calls it, from 1 to 7. */
  id: number;
  pack(bytes: Buffer): Buffer;
  /** Gives at most `length` bytes, whatever the input claims. */
  unpack(packed: Buffer, length: number): Buffer;
}

/** Takes time in proportion to the packed size. */
export const DEFLATE: Codec = {
  id: 1,
  pack: (bytes) => deflateRawSync(bytes, { chunkSize: bytes.length }),
  // With a byte to spare, it is all inflated in one step and into one buffer.
  unpack: (packed, length) => inflateRawSync(packed, { chunkSize: length + 1, maxOutputLength: length }),
};

/** Stores about a third more, and unpacks up to four times as fast. */
export const LZ4: Codec = {
  id: 2,
  pack: (bytes) => compressSync(bytes),
  unpack(packed, length) {
    // The library allocates as much as the first four bytes say.
    if (packed.length < 4 || packed.readUInt32LE() !== length) throw new RangeError("a chunk has the wrong length");
    return uncompressSync(packed);
  },
};

export function codecOf(id: number): Codec | undefined {
  return [DEFLATE, LZ4].find((codec) => codec.id === id);
}
