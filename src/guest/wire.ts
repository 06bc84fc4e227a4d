/** The frames of the channel to the agent. The other half is agent/agent.h. */

export const MAX_CHUNK = 256 * 1024;
export const MAX_PAYLOAD = MAX_CHUNK + 16 * 1024;
const HEADER_BYTES = 16;
const MAGIC = 0xa5;
const TRAILER = 0x5a;

/** Completes any frame that the agent has only half of, with a trailer that makes it drop that frame. */
export const PADDING = Buffer.alloc(HEADER_BYTES + MAX_PAYLOAD + 1);

export const Op = {
  reset: 1,
  calls: 2,
  write: 3,
  close: 4,
  cancel: 5,
  spawn: 6,
  output: 7,
  input: 8,
  control: 9,
  list: 10,
  inputAt: 11,
  syncAfterWrites: 12,
} as const;

export interface Request {
  op: number;
  flags?: number;
  value?: number;
  body?: readonly Uint8Array[];
}

export interface Reply {
  id: number;
  /** The result, or minus errno. */
  value: number;
  body: Buffer;
}

export function encodeFrame(id: number, { op, flags = 0, value = 0, body = [] }: Request): Buffer {
  const length = body.reduce((sum, part) => sum + part.length, 0);
  if (length > MAX_PAYLOAD) throw new RangeError(`A request of ${length} bytes does not fit in a frame.`);
  const header = Buffer.allocUnsafe(HEADER_BYTES);
  header[0] = MAGIC;
  header[1] = op;
  header.writeUInt16LE(flags, 2);
  header.writeUInt32LE(id, 4);
  header.writeUInt32LE(length, 8);
  header.writeInt32LE(value, 12);
  return Buffer.concat([header, ...body, Buffer.of(TRAILER)]);
}

/** Splits what the guest sends into replies. It holds at most one frame, and throws on anything malformed. */
export class ReplyParser {
  #chunks: Buffer[] = [];
  #held = 0;
  #needed = HEADER_BYTES;
  #nonce: Buffer | undefined;

  /** With a nonce, everything up to its end is left over from an earlier session and is skipped. */
  constructor(nonce?: Buffer) {
    this.#nonce = nonce;
  }

  push(chunk: Buffer): Reply[] {
    this.#chunks.push(chunk);
    this.#held += chunk.length;
    if (this.#held < this.#needed && !this.#nonce) return [];
    let bytes = this.#skipToNonce(this.#chunks.length === 1 ? chunk : Buffer.concat(this.#chunks));
    const replies: Reply[] = [];
    this.#needed = HEADER_BYTES;
    while (!this.#nonce && bytes.length >= HEADER_BYTES) {
      const length = bytes.readUInt32LE(8);
      if (bytes[0] !== MAGIC || length > MAX_PAYLOAD) throw new Error("it sent a malformed header");
      const end = HEADER_BYTES + length;
      if (bytes.length <= end) {
        this.#needed = end + 1;
        break;
      }
      if (bytes[end] !== TRAILER) throw new Error("it sent a malformed trailer");
      replies.push({
        id: bytes.readUInt32LE(4),
        value: bytes.readInt32LE(12),
        body: bytes.subarray(HEADER_BYTES, end),
      });
      bytes = bytes.subarray(end + 1);
    }
    this.#chunks = bytes.length ? [bytes] : [];
    this.#held = bytes.length;
    return replies;
  }

  #skipToNonce(bytes: Buffer): Buffer {
    const nonce = this.#nonce;
    if (!nonce) return bytes;
    const at = bytes.indexOf(nonce);
    if (at < 0) return bytes.subarray(-nonce.length);
    this.#nonce = undefined;
    return bytes.subarray(at + nonce.length);
  }
}
