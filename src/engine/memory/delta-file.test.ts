import { randomBytes } from "node:crypto";
import { appendFileSync, mkdtempSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { crc32 } from "node:zlib";
import fc from "fast-check";
import { expect, onTestFinished, test } from "vitest";
import { DEFLATE, LZ4 } from "./codecs.ts";
import { applyDelta, checkDelta, copyDeltas, deltaTail, writeDeltaPages } from "./delta-file.ts";
import { differing, File, PAGE, pageCount } from "./pages.ts";

const PAGES = 16_384;
const USED = 1200;
const NOISE = randomBytes(USED * PAGE);

/** A buffer of this process stands in for a VM's memory. One this large gets a mapping of its own. */
function ownMemory() {
  const buffer = Buffer.alloc(PAGES * PAGE);
  const mark = buffer.fill(`${Math.random()}`, 0, 64).subarray(0, 64);
  using memory = new File("/proc/self/mem");
  const head = Buffer.alloc(2 * PAGE);
  for (const [, from, to] of readFileSync("/proc/self/maps", "latin1").matchAll(/^(\w+)-(\w+) rw-p 0+ 00:00 0 *$/gm)) {
    const [start, end] = [Number.parseInt(from, 16), Number.parseInt(to, 16)];
    for (let page = start; page + buffer.length <= end; page += PAGE) {
      memory.read(head, page);
      const at = head.indexOf(mark);
      if (at >= 0) return { pages: buffer.subarray(0, USED * PAGE), pid: process.pid, address: page + at };
    }
  }
  throw new Error("The buffer was not found.");
}

function scratch() {
  const directory = mkdtempSync(join(tmpdir(), "torpor-test-"));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  return directory;
}

/** Packs a delta of these pages, and gives its codec and its path. */
function pack(pages: Buffer) {
  const directory = scratch();
  const [plain, path] = [join(directory, "plain"), join(directory, "packed")];
  const tail = deltaTail({ runs: Uint32Array.of(0, pages.length / PAGE), size: 0, crc: 0 }, Uint8Array.of(1));
  writeFileSync(plain, Buffer.concat([pages, tail]));
  const copied = copyDeltas([plain], path, true);
  appendFileSync(path, deltaTail(copied.pages, copied.devices));
  return { codecId: copied.pages.packed.codecId, path };
}

/** Every other page is zeros, so it is compressed to half. */
function halfNoise(mebibytes: number) {
  const pages = randomBytes(mebibytes * 256 * PAGE);
  for (let at = 0; at < pages.length; at += 2 * PAGE) pages.fill(0, at, at + PAGE);
  return pages;
}

test.each([
  ["little", 2, DEFLATE],
  ["too much", 34, LZ4],
])("a delta with %s to inflate is packed with the codec for that, and comes back the same", (_, mebibytes, { id }) => {
  const pages = halfNoise(mebibytes);
  const { codecId, path } = pack(pages);
  expect(codecId).toBe(id);
  expect(statSync(path).size).toBeLessThan(0.55 * pages.length);
  copyDeltas([path], `${path}.back`, false);
  expect(readFileSync(`${path}.back`).equals(pages)).toBe(true);
});

test.each([DEFLATE, LZ4])(
  "a damaged chunk of codec $id is refused, or gives no more than it should",
  ({ id, pack }) => {
    const path = join(scratch(), "delta");
    const whole = pack(Buffer.alloc(2 * PAGE, "some words, and some more words"));
    const check = (chunk) => {
      const pages = { runs: Uint32Array.of(0, 2), packed: { codecId: id, chunks: Uint32Array.of(chunk.length) } };
      writeFileSync(path, Buffer.concat([chunk, deltaTail(pages, Uint8Array.of(1))]));
      return checkDelta(path, 2 * PAGE, 2 * PAGE).bytes;
    };
    const bytes = check(whole);
    for (const wrong of [pack(Buffer.alloc(PAGE)), pack(Buffer.alloc(200 * PAGE)), whole.subarray(0, 3)])
      expect(() => check(wrong)).toThrow();
    const holds = (at, byte) => {
      try {
        return check(Buffer.from(whole).fill(byte, at, at + 1)) === bytes;
      } catch (error) {
        return error instanceof Error;
      }
    };
    fc.assert(fc.property(fc.nat(whole.length - 1), fc.nat(255), holds), { seed: 1, numRuns: 300 });
  },
);

test("each delta of a chain has only what changed since the one before, and together they put every page back", () => {
  const directory = scratch();
  const { pages, ...memory } = ownMemory();
  const [base, original] = [join(directory, "base"), Buffer.alloc(pages.length, 1)];
  writeFileSync(base, original);

  let files = 0;
  const writes = fc.array(fc.tuple(fc.nat(USED - 1), fc.oneof(fc.nat(3), fc.nat(600)), fc.nat(3)));
  const holds = (rounds, compare, parts) => {
    const [deltas, touched] = [[], Buffer.alloc(pages.length)];
    original.copy(pages);
    for (const round of rounds) {
      const before = Buffer.from(pages);
      for (const [page, count, byte] of round) {
        const range = [page * PAGE, Math.min(page + count, USED) * PAGE];
        pages.fill(byte === 3 ? NOISE.subarray(range[0]) : byte, ...range);
        touched.fill(1, ...range);
      }
      const path = join(directory, `${files++}`);
      const written = differing(touched, Buffer.alloc(pages.length));
      const delta = writeDeltaPages(
        memory,
        written,
        path,
        { deltas, base: compare ? base : undefined },
        { packed: round.length % 2 === 1 },
      );
      if (compare) expect(delta.runs).toEqual(differing(pages, before));
      expect([delta.size, delta.crc]).toEqual([
        delta.packed?.chunks.reduce((a, b) => a + b, 0) ?? PAGE * pageCount(delta.runs),
        crc32(readFileSync(path)),
      ]);
      appendFileSync(path, deltaTail(delta, Uint8Array.of(deltas.push(path))));
    }
    const expected = Buffer.from(pages);
    const whole = join(directory, `${files++}`);
    const copied = copyDeltas(deltas, whole, compare);
    appendFileSync(whole, deltaTail(copied.pages, copied.devices));
    for (const chain of [deltas, [whole]]) {
      original.copy(pages);
      for (let part = 0; part < parts; part++)
        expect([...applyDelta(chain, memory, { part, parts })]).toEqual([rounds.length]);
      expect(pages.equals(expected)).toBe(true);
    }
  };
  fc.assert(
    fc.property(fc.array(writes, { minLength: 1, maxLength: 4 }), fc.boolean(), fc.integer({ min: 1, max: 3 }), holds),
    {
      seed: 1,
      numRuns: 15,
    },
  );
});
