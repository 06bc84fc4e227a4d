/**
 * A delta file: the pages that changed since the save before it, then their runs, then the device state, then the byte
 * lengths of those last two. A guest's memory is a memory file with a chain of them on top.
 *
 * In a packed one, the device state is deflated, and each chunk of the pages is compressed unless that gains little. The
 * chunks' lengths then come before the runs, and the lowest three bits of the runs' length name the chunks' codec.
 *
 * These calls block, so they run in a worker.
 */
import { fstatSync, rmSync } from "node:fs";
import { crc32, deflateRawSync, inflateRawSync } from "node:zlib";
import { type Codec, codecOf, DEFLATE, LZ4 } from "./codecs.ts";
import {
  File,
  type MappedMemory,
  memoryPath,
  PAGE,
  pageCount,
  pieces,
  RunList,
  type Runs,
  type Share,
  without,
} from "./pages.ts";

const CHUNK_PAGES = 256;
const CHUNK_BYTES = CHUNK_PAGES * PAGE;
const READ_AHEAD_BYTES = 64 * PAGE;
const CODEC_BITS = 7;
/** A chunk that is compressed to more than this share of itself is not worth unpacking. */
const WORTH_PACKING = 0.9;
/** A wake that had to inflate more would be slower than reading all of the memory from a plain file. */
const MOST_DEFLATED_BYTES = 16 * CHUNK_BYTES;
/** Every other page of 64 GiB, and more devices than QEMU may write. */
const MAX_TAIL_BYTES = { runs: 2 ** 26, devices: 2 ** 24 };
const chunk = Buffer.allocUnsafeSlow(CHUNK_BYTES);
const staged = Buffer.allocUnsafeSlow(CHUNK_BYTES);
const packedChunk = Buffer.allocUnsafeSlow(CHUNK_BYTES);
const original = Buffer.allocUnsafeSlow(CHUNK_BYTES);

/** A delta file that still lacks its tail. */
export interface DeltaPages {
  runs: Runs;
  /** With the length of each chunk in the file. */
  packed?: { codecId: number; chunks: Uint32Array } | undefined;
  size: number;
  crc: number;
}

export const NO_PAGES: DeltaPages = { runs: new Uint32Array(), size: 0, crc: 0 };

function bytesOf(numbers: Uint32Array): Uint8Array {
  return new Uint8Array(numbers.buffer, numbers.byteOffset, numbers.byteLength);
}

export function deltaTail({ runs, packed }: DeltaPages, deviceState: Uint8Array): Buffer {
  const devices = packed ? deflateRawSync(deviceState) : deviceState;
  const lengths = Uint32Array.of(runs.byteLength + (packed?.codecId ?? 0), devices.length);
  return Buffer.concat([bytesOf(packed?.chunks ?? new Uint32Array()), bytesOf(runs), devices, bytesOf(lengths)]);
}

class TooSlowToInflate extends Error {}

/** Writes pages, which must come in order. */
class PageWriter implements Disposable {
  readonly #file: File;
  readonly #runs = new RunList();
  readonly #codec: Codec | undefined;
  readonly #chunks: number[] = [];
  #packedBytes = 0;
  #size = 0;
  #crc = 0;
  #held = 0;

  constructor(path: string, codec?: Codec) {
    this.#file = new File(path, "wx");
    this.#codec = codec;
  }

  add(page: number, from: Buffer, at: number): void {
    this.#runs.add(page);
    this.#held += from.copy(staged, this.#held, at, at + PAGE);
    if (this.#held === CHUNK_BYTES) this.#flush();
  }

  finish(): DeltaPages {
    if (this.#held) this.#flush();
    const packed = this.#codec && { codecId: this.#codec.id, chunks: Uint32Array.from(this.#chunks) };
    return { runs: this.#runs.finish(), packed, size: this.#size, crc: this.#crc };
  }

  [Symbol.dispose](): void {
    this.#file[Symbol.dispose]();
  }

  #flush(): void {
    const pages = staged.subarray(0, this.#held);
    const packed = this.#codec?.pack(pages);
    const bytes = packed && packed.length < WORTH_PACKING * pages.length ? packed : pages;
    if (bytes === packed) this.#packedBytes += bytes.length;
    if (this.#codec === DEFLATE && this.#packedBytes > MOST_DEFLATED_BYTES) throw new TooSlowToInflate();
    this.#chunks.push(bytes.length);
    this.#file.write(bytes, this.#size);
    this.#crc = crc32(bytes, this.#crc);
    this.#size += bytes.length;
    this.#held = 0;
  }
}

/** Packs them as small as a quick wake allows, so `addPages` may be called a second time. */
function writePages(path: string, packed: boolean, addPages: (writer: PageWriter) => void): DeltaPages {
  const write = (codec?: Codec): DeltaPages => {
    using writer = new PageWriter(path, codec);
    addPages(writer);
    return writer.finish();
  };
  try {
    return write(packed ? DEFLATE : undefined);
  } catch (error) {
    if (!(error instanceof TooSlowToInflate)) throw error;
    rmSync(path);
    return write(LZ4);
  }
}

class Delta {
  readonly runs: Runs;
  readonly devices: Uint8Array;
  /** The length of its pages, once unpacked. */
  readonly pageBytes: number;
  /** Where each chunk starts and the last one ends, if it is packed. */
  readonly starts: number[] | undefined;
  readonly #codec: Codec | undefined;
  readonly #file: File;
  #buffer: Buffer = Buffer.allocUnsafeSlow(READ_AHEAD_BYTES);
  /** Which bytes of the pages are in the buffer. */
  #ahead = { at: 0, end: 0 };

  constructor(file: File) {
    this.#file = file;
    let end = fstatSync(file.fd).size;
    const takeLast = (length: number): Uint8Array => {
      if (length > end) throw new RangeError("a delta is shorter than its tail");
      end -= length;
      const bytes = new Uint8Array(length);
      file.read(bytes, end);
      return bytes;
    };
    const [runBytes = 0, deviceBytes = 0] = new Uint32Array(takeLast(8).buffer);
    this.#codec = codecOf(runBytes & CODEC_BITS);
    if (
      (runBytes & CODEC_BITS && !this.#codec) ||
      runBytes > MAX_TAIL_BYTES.runs ||
      deviceBytes > MAX_TAIL_BYTES.devices
    )
      throw new RangeError("a delta's tail is malformed");
    const devices = takeLast(deviceBytes);
    this.devices = this.#codec ? inflateRawSync(devices, { maxOutputLength: MAX_TAIL_BYTES.devices }) : devices;
    this.runs = new Uint32Array(takeLast(runBytes & ~CODEC_BITS).buffer);
    this.pageBytes = pageCount(this.runs) * PAGE;
    if (this.#codec) {
      const starts = [0];
      for (const length of new Uint32Array(takeLast(4 * Math.ceil(this.pageBytes / CHUNK_BYTES)).buffer)) {
        if (length > CHUNK_BYTES) throw new RangeError("a delta has too long a chunk");
        starts.push((starts.at(-1) ?? 0) + length);
      }
      this.starts = starts;
    }
    if ((this.starts?.at(-1) ?? this.pageBytes) !== end) throw new RangeError("a delta's pages do not fit its tail");
  }

  /** Most runs are a page or two, and are read in the order in which they lie. */
  read(into: Buffer, at: number): void {
    if (!this.starts && into.length > READ_AHEAD_BYTES / 2) {
      this.#file.read(into, at);
      return;
    }
    for (let done = 0; done < into.length; ) {
      const from = at + done;
      if (from < this.#ahead.at || from >= this.#ahead.end) this.#fill(from);
      done += this.#buffer.copy(into, done, from - this.#ahead.at, this.#ahead.end - this.#ahead.at);
    }
  }

  #fill(from: number): void {
    const [at, most] = this.starts ? [from - (from % CHUNK_BYTES), CHUNK_BYTES] : [from, READ_AHEAD_BYTES];
    const length = Math.min(most, this.pageBytes - at);
    if (from >= this.pageBytes) throw new RangeError("a page lies outside its delta");
    if (this.starts && this.#codec) {
      const [start = 0, end = 0] = this.starts.slice(at / CHUNK_BYTES, at / CHUNK_BYTES + 2);
      const isRaw = end - start === length;
      const stored = isRaw ? Buffer.allocUnsafeSlow(length) : packedChunk.subarray(0, end - start);
      this.#file.read(stored, start);
      this.#buffer = isRaw ? stored : this.#codec.unpack(stored, length);
      if (this.#buffer.length !== length) throw new RangeError("a chunk of a delta is too short");
    } else {
      this.#file.read(this.#buffer.subarray(0, length), at);
    }
    this.#ahead = { at, end: at + length };
  }
}

/** Pages that no later delta has, and where they lie in the one that does. */
interface Segment {
  page: number;
  count: number;
  delta: Delta;
  at: number;
}

function segmentsOf(delta: Delta, later: readonly Delta[]): Segment[] {
  const visible = later.reduce((runs, other) => without(runs, other.runs), delta.runs);
  const segments: Segment[] = [];
  let [run, at] = [0, 0];
  for (const [page, count] of pieces(visible, 2 ** 32)) {
    for (; page >= (delta.runs[run] ?? page) + (delta.runs[run + 1] ?? 1); run += 2)
      at += (delta.runs[run + 1] ?? 0) * PAGE;
    segments.push({ page, count, delta, at: at + (page - (delta.runs[run] ?? 0)) * PAGE });
  }
  return segments;
}

/** Delta files, oldest first, read as one. */
export class Chain implements Disposable {
  /** Every page that it has. */
  readonly runs: Runs;
  /** The newest device state. */
  readonly devices: Uint8Array;
  readonly #files: File[] = [];
  readonly #segments: Segment[];
  #next = 0;

  constructor(paths: readonly string[]) {
    try {
      for (const path of paths) this.#files.push(new File(path));
      const deltas = this.#files.map((file) => new Delta(file));
      this.#segments = deltas
        .flatMap((delta, i) => segmentsOf(delta, deltas.slice(i + 1)))
        .sort((a, b) => a.page - b.page);
      this.devices = deltas.at(-1)?.devices ?? new Uint8Array();
    } catch (error) {
      this[Symbol.dispose]();
      throw error;
    }
    const runs = new RunList();
    for (const { page, count } of this.#segments) runs.add(page, count);
    this.runs = runs.finish();
  }

  /** Copies those of the pages from `first` on that it has, and tells `found` of them. Each call must be for later pages. */
  read(into: Buffer, first: number, found?: (offset: number, length: number) => void): void {
    const end = first + into.length / PAGE;
    for (
      let segment = this.#segments[this.#next];
      segment && segment.page < end;
      segment = this.#segments[++this.#next]
    ) {
      const [from, to] = [Math.max(first, segment.page), Math.min(end, segment.page + segment.count)];
      if (from < to) {
        segment.delta.read(
          into.subarray((from - first) * PAGE, (to - first) * PAGE),
          segment.at + (from - segment.page) * PAGE,
        );
        found?.(from - first, to - from);
      }
      if (segment.page + segment.count > end) break;
    }
  }

  [Symbol.dispose](): void {
    for (const file of this.#files) file[Symbol.dispose]();
  }
}

/** What a new delta builds on. Pages that it has as they are now are left out; the base's only if that is given. */
export interface Earlier {
  deltas: readonly string[];
  base?: string | undefined;
}

export function writeDeltaPages(
  memory: MappedMemory,
  written: Runs,
  output: string,
  earlier: Earlier,
  { packed = false } = {},
): DeltaPages {
  using source = new File(memoryPath(memory));
  using base = earlier.base ? new File(earlier.base) : undefined;
  const isKnown = new Uint8Array(CHUNK_PAGES);
  const found = (offset: number, length: number): void => void isKnown.fill(1, offset, offset + length);
  return writePages(output, packed, (writer) => {
    using chain = new Chain(earlier.deltas);
    for (const [page, count] of pieces(written, CHUNK_PAGES)) {
      const [now, before] = [chunk.subarray(0, count * PAGE), original.subarray(0, count * PAGE)];
      source.read(now, memory.address + page * PAGE);
      isKnown.fill(0, 0, count);
      chain.read(before, page, found);
      for (let i = 0, at = 0; i < count; i++, at += PAGE) {
        if (!isKnown[i]) base?.read(before.subarray(at, at + PAGE), (page + i) * PAGE);
        if ((isKnown[i] || base) && now.compare(before, at, at + PAGE, at, at + PAGE) === 0) continue;
        writer.add(page + i, now, at);
      }
    }
  });
}

/** Writes the pages of a chain as one delta, and gives what its tail needs. */
export function copyDeltas(
  paths: readonly string[],
  output: string,
  packed: boolean,
): { pages: DeltaPages; devices: Uint8Array } {
  const pages = writePages(output, packed, (writer) => {
    using chain = new Chain(paths);
    for (const [page, count] of pieces(chain.runs, CHUNK_PAGES)) {
      chain.read(chunk.subarray(0, count * PAGE), page);
      for (let i = 0; i < count; i++) writer.add(page + i, chunk, i * PAGE);
    }
  });
  return { pages, devices: readDevices(paths).devices };
}

/** Throws unless a file from elsewhere is a delta of such a memory, with at most `maxBytes` once unpacked. Gives that size. */
export function checkDelta(path: string, memoryBytes: number, maxBytes: number): { packed: boolean; bytes: number } {
  using file = new File(path);
  const delta = new Delta(file);
  const { runs, pageBytes, devices, starts } = delta;
  if (pageBytes > maxBytes) throw new RangeError("its deltas have too many pages");
  for (let i = 0, end = 0; i < runs.length; i += 2) {
    const [first = 0, count = 0] = runs.subarray(i, i + 2);
    if (first < end || count === 0) throw new RangeError("a delta's pages are out of order");
    end = first + count;
    if (end * PAGE > memoryBytes) throw new RangeError("a saved page lies outside the memory");
  }
  if (starts) for (let at = 0; at < pageBytes; at += CHUNK_BYTES) delta.read(chunk.subarray(0, PAGE), at);
  return { packed: starts !== undefined, bytes: pageBytes + runs.byteLength + devices.length };
}

/** Gives the newest device state, and whether the deltas have any pages. */
export function readDevices(paths: readonly string[]): { devices: Uint8Array; hasPages: boolean } {
  using chain = new Chain(paths);
  return { devices: chain.devices, hasPages: chain.runs.length > 0 };
}

/** Writes the pages into a VM that has not started, and returns the device state. It must not start until the files are verified. */
export function applyDelta(paths: readonly string[], memory: MappedMemory, { part, parts }: Share): Uint8Array {
  using chain = new Chain(paths);
  using target = new File(memoryPath(memory), "r+");
  // Each worker takes one stretch, so that few chunks are unpacked twice.
  const pagesEach = Math.ceil(pageCount(chain.runs) / parts);
  let passed = 0;
  for (const [page, count] of pieces(chain.runs, CHUNK_PAGES)) {
    const isMine = Math.floor(passed / pagesEach) === part;
    passed += count;
    if (!isMine) continue;
    if ((page + count) * PAGE > memory.bytes) throw new RangeError("a saved page lies outside the memory");
    const bytes = chunk.subarray(0, count * PAGE);
    chain.read(bytes, page);
    target.write(bytes, memory.address + page * PAGE);
  }
  return chain.devices;
}
