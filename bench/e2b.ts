/**
 * Times E2B's own client against a daemon of its own.
 *
 * node scripts/run-ts.mjs bench/e2b.ts [--rounds 20] [--output-mb 100] [--file-mb 100] [--files 1000] [--forks 100]
 */
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { parseArgs } from "node:util";
import { TestDaemon } from "../test/support/daemon.ts";
import { e2b, pointAt } from "../test/support/e2b.ts";

const DEFAULTS = { rounds: 20, "output-mb": 100, "file-mb": 100, files: 1000, forks: 100 };
const { values } = parseArgs({
  options: Object.fromEntries(Object.keys(DEFAULTS).map((name) => [name, { type: "string" } as const])),
});
const [rounds, outputMb, fileMb, fileCount, count] = Object.entries(DEFAULTS).map(([name, usual]) => {
  const size = Number(values[name] ?? usual);
  assert(Number.isInteger(size) && size > 0, `--${name} must be a whole number above 0.`);
  return size;
}) as [number, number, number, number, number];

const samples = new Map<string, number[]>();

async function time<T>(name: string, work: () => Promise<T>): Promise<T> {
  const began = performance.now();
  const result = await work();
  samples.set(name, [...(samples.get(name) ?? []), performance.now() - began]);
  return result;
}

const daemon = await new TestDaemon().start();
try {
  pointAt(daemon);
  const sandbox = await e2b.Sandbox.create({ timeoutMs: 3_600_000 });
  const { commands, files } = sandbox;
  const patient = { requestTimeoutMs: 600_000 };
  for (let round = 0; round < rounds; round++) {
    await (await time("create", () => e2b.Sandbox.create())).kill();
    await time("pause", () => sandbox.pause());
    await time("connect (resumes)", () => sandbox.connect());
  }
  await commands.run("true");
  for (let round = 0; round < rounds; round++) {
    await time("run `true`", () => commands.run("true"));
    await time("the same login shell, by Torpor's API", () => daemon.sh(sandbox.sandboxId, ["bash", "-lc", "true"]));
    await time("write a small file", () => files.write("small", "x"));
    await time("read a small file", () => files.read("small"));
  }

  const flood = `head -c ${outputMb}000000 /dev/zero`;
  const { stdout } = await time(`${outputMb} MB of output`, () => commands.run(flood, { timeoutMs: 0 }));
  assert.equal(stdout.length, outputMb * 1e6);

  const content = randomBytes(fileMb * 1e6);
  await time(`write ${fileMb} MB`, () => files.write("large", new Blob([content]), patient));
  await time("the same, by Torpor's API", () => daemon.write(sandbox.sandboxId, "large2", content));
  assert(content.equals(await time(`read ${fileMb} MB`, () => files.read("large", { format: "bytes", ...patient }))));

  const many = Array.from({ length: fileCount }, (_, i) => ({ path: `many/${i % 20}/${i}`, data: "x".repeat(1000) }));
  await time(`write ${fileCount} files of 1 kB`, () => files.write(many, patient));
  const listed = await time(`list ${fileCount} files`, () => files.list("many", { depth: 2, ...patient }));
  assert.equal(listed.filter(({ type }) => type === "file").length, fileCount);

  const source = await e2b.Sandbox.create();
  await time(`${count} forks, at the client's most of 20 in a call`, async () => {
    for (let left = count; left > 0; left -= 20) await source.fork({ count: Math.min(left, 20), ...patient });
  });
} finally {
  await daemon.destroy();
}

const rows = [...samples].map(([name, all]) => {
  const sorted = all.toSorted((a, b) => a - b).map((ms) => Math.round(ms * 10) / 10);
  return [name, { runs: all.length, "median ms": sorted[all.length >> 1], "worst ms": sorted.at(-1) }];
});
console.table(Object.fromEntries(rows));
