/** Feeds the agent's C, built with AddressSanitizer and UBSan, requests that are nearly right. */
import { mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import fc from "fast-check";
import { afterAll, beforeAll, expect } from "vitest";
import { ints, longs } from "../../../src/guest/batch.ts";
import { encodeFrame, MAX_CHUNK, MAX_PAYLOAD, Op, PADDING, ReplyParser } from "../../../src/guest/wire.ts";
import { packageRoot } from "../../../src/host/paths.ts";
import { run } from "../../../src/host/programs.ts";

const AGENT = join(packageRoot, "agent");
const HARNESS = join(AGENT, "fuzz", "harness.c");
const CC_FLAGS = ["-g", "-std=gnu2x", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"];
/** All that the agent may call for real. Anything else needs a stand-in before the harness is run. */
const HARMLESS =
  /^(__(asan|ubsan)_\w+|mem\w+|(m|c|re)alloc|free|snprintf|strstr|mmap|munmap|madvise|abort|_exit|clock_gettime|sigemptyset|_*environ|__errno_location|__stack_chk_\w+|_GLOBAL_OFFSET_TABLE_)$/;

const EDGES = [0, 1, -1, 16383, 16384, 65536, MAX_CHUNK, MAX_PAYLOAD, 2 * MAX_PAYLOAD, 2 ** 31 - 1, -(2 ** 31)];
const word = fc.oneof({ weight: 8, arbitrary: fc.nat(200) }, fc.constantFrom(...EDGES), fc.integer());
const mostly = (usual) => fc.oneof({ weight: 12, arbitrary: usual }, word);
const bytes = fc.oneof(
  { weight: 200, arbitrary: fc.uint8Array({ maxLength: 80 }) },
  fc.constantFrom(4096, MAX_CHUNK).map((length) => Buffer.alloc(length, 0xa5)),
);
const commandId = fc.nat(40).map((n) => Buffer.from(`${n}`.padStart(16, "a")));
const numbers = (pack, ...each) => fc.tuple(...each).map((values) => pack(...values));
const always = (value) => mostly(fc.constant(value));

const call = fc.tuple(numbers(ints, fc.integer(), word, word, word), numbers(longs, ...Array(6).fill(fc.nat(4))));
const calls = fc
  .array(call)
  .chain((list) => fc.tuple(numbers(ints, always(list.length)), ...list.flat().map(fc.constant)));
const spawnHead = numbers(
  ints,
  word,
  word,
  ...[1, 2, 1, 4].map(always),
  mostly(fc.constantFrom(7, 100, 70_000)),
  ...Array(5).fill(word),
);
const spawnRest = fc.constant(Buffer.from("note\0\0\0\0/\0sh\0-c\0A=b\0"));

const BODIES = [
  [Op.calls, calls],
  [Op.spawn, fc.tuple(commandId, numbers(longs, word), spawnHead, spawnRest)],
  [Op.output, fc.tuple(commandId, numbers(longs, word, word))],
  [Op.input, fc.tuple(commandId, bytes)],
  [Op.inputAt, fc.tuple(commandId, numbers(longs, word), bytes)],
  [Op.control, fc.tuple(commandId, numbers(longs, word))],
  ...[Op.write, Op.close, Op.cancel, Op.list].map((op) => [op, fc.tuple(bytes)]),
];
const request = fc.oneof(
  ...BODIES.map(([op, body]) => ({ weight: 50, arbitrary: fc.record({ op: fc.constant(op), body }) })),
  fc.record({ op: fc.nat(12), body: fc.tuple(bytes) }),
);
const frame = fc
  .tuple(fc.nat(200), request, fc.oneof(fc.nat(31), fc.nat(0xffff)), fc.oneof(fc.nat(6), word))
  .map(([id, { op, body }, flags, value]) => encodeFrame(id, { op, flags, value, body }));
// Half a frame would swallow those after it, so it comes with the padding that a daemon sends after a crash.
const broken = fc.oneof(
  bytes,
  fc.tuple(frame, fc.nat()).map(([whole, at]) => whole.subarray(0, at % whole.length)),
  fc
    .tuple(frame, fc.nat(), fc.nat(255))
    .map(([whole, at, byte]) => whole.fill(byte, at % whole.length, (at % whole.length) + 1)),
);
const piece = fc.oneof(
  { weight: 300, arbitrary: frame },
  broken.map((part) => Buffer.concat([part, PADDING])),
);

export function useAgentFuzzer() {
  const cwd = mkdtempSync(join(tmpdir(), "torpor-fuzz-"));
  afterAll(() => rmSync(cwd, { recursive: true }));
  beforeAll(async () => {
    const sources = readdirSync(AGENT).filter((name) => name.endsWith(".c") && !["main.c", "syncer.c"].includes(name));
    await run("cc", [...CC_FLAGS, "-r", "-nostdlib", "-o", "agent.o", ...sources.map((name) => join(AGENT, name))], {
      cwd,
    });
    const replaced = readFileSync(HARNESS, "utf8").match(/(?<=__wrap_|NEVER\()(?!name)\w+/g);
    const called = String(await run("nm", ["--undefined-only", "--just-symbols", "agent.o"], { cwd })).match(/\S+/g);
    expect(called.filter((name) => !replaced.includes(name) && !HARMLESS.test(name))).toEqual([]);
    await run("cc", [...CC_FLAGS, HARNESS, "agent.o", ...replaced.map((name) => `-Wl,--wrap=${name}`)], { cwd });
  });

  /** The agent must survive the requests, and then start a new session that works. */
  return async (seed: number, requests: number) => {
    const nonce = Buffer.from("a new session...");
    const session = [encodeFrame(0, { op: Op.reset, body: [nonce] }), encodeFrame(7, { op: Op.close, value: -1 })];
    const input = Buffer.concat([...fc.sample(piece, { seed, numRuns: requests }), PADDING, ...session]);
    // Without this, AddressSanitizer fails to start on kernels that randomize addresses widely.
    const output = await run("setarch", ["--addr-no-randomize", "./a.out", `${seed}`], { cwd, input });
    expect(new ReplyParser(nonce).push(output), `seed ${seed}`).toMatchObject([{ id: 7, value: 0 }]);
  };
}
