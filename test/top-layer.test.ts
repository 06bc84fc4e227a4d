/** The layer that takes a VM's writes, judged by QEMU's own tools. */
import { mkdtempSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import fc from "fast-check";
import { afterAll, expect, test } from "vitest";
import { blankLayer, CLUSTER_BYTES } from "../src/engine/qemu/qemu-img.ts";
import { isBlank, withTablesOf } from "../src/engine/qemu/top-layer.ts";
import { run } from "../src/host/programs.ts";
import { range } from "./support/checks.ts";

const directory = mkdtempSync(join(tmpdir(), "torpor-layers-"));
afterAll(() => rmSync(directory, { recursive: true }));

const blankOf = (sizeGiB) => blankLayer(directory, join(directory, "blank"), sizeGiB);
const inTable = (place) => `${place * 32 + 1}M`;
const writesTo = (places) => places.map((place) => `write -P 7 ${inTable(place)} 4k`);
const tablesIn = (layer, blank) => Math.ceil(layer.length / CLUSTER_BYTES) - Math.ceil(blank.length / CLUSTER_BYTES);

/** Writes a layer, and has QEMU do this to it. A damaged or leaking one fails the check. */
async function layerFile(name, content, commands = []) {
  const path = join(directory, name);
  writeFileSync(path, content);
  await run("qemu-io", ["-f", "qcow2", ...["flush", ...commands].flatMap((command) => ["-c", command]), path]);
  await run("qemu-img", ["check", "-f", "qcow2", path]);
  return path;
}

test.for([1, 1024])("on a disk of %i GiB, writing where the last layer was written adds no table", async (sizeGiB) => {
  const blank = await blankOf(sizeGiB);
  const somePlaces = fc.uniqueArray(fc.nat(sizeGiB * 32 - 1), { minLength: 1, maxLength: 8 });
  const property = fc.asyncProperty(somePlaces, async (places) => {
    const next = withTablesOf(blank, await layerFile("last", blank, writesTo(places)));
    expect(isBlank(await layerFile("next", next))).toBe(true);
    const reads = places.map((place) => `read -P 7 ${inTable(place)} 4k`);
    const written = await layerFile("next", next, [...writesTo(places), ...reads]);
    expect([isBlank(written), statSync(written).size]).toEqual([false, next.length + places.length * CLUSTER_BYTES]);
  });
  await fc.assert(property, { seed: 1, numRuns: 5, examples: [[[0, sizeGiB * 32 - 1]]] });
});

test("a layer that has only been given zeros is not blank, though it has not grown", async () => {
  const blank = await blankOf(1);
  const next = withTablesOf(blank, await layerFile("last", blank, writesTo([3])));
  const zeroed = await layerFile("next", next, [`write -z ${inTable(3)} 64k`]);
  expect([isBlank(zeroed), statSync(zeroed).size]).toEqual([false, next.length]);
});

test("nor is one whose data has been written before its table", async () => {
  const blank = await blankOf(1);
  const next = withTablesOf(blank, await layerFile("last", blank, writesTo([3])));
  expect(isBlank(await layerFile("next", Buffer.concat([next, Buffer.alloc(CLUSTER_BYTES, 7)])))).toBe(false);
});

test("tables are not passed on if they went unused, or if there were many", async () => {
  const blank = await blankOf(1);
  const second = withTablesOf(blank, await layerFile("first", blank, writesTo([1, 2, 3])));
  const third = withTablesOf(blank, await layerFile("second", second, writesTo([2])));
  const afterMany = withTablesOf(blank, await layerFile("many", blank, writesTo(range(9))));
  expect([second, third, afterMany].map((layer) => tablesIn(layer, blank))).toEqual([3, 1, 0]);
});

test("whatever the last layer holds, the next is sound and blank", async () => {
  const blank = await blankOf(1);
  const sound = readFileSync(await layerFile("last", await blankOf(2), writesTo([0, 5, 40])));
  const inHeaderOrIndex = fc.oneof(fc.nat(55), fc.integer({ min: 3 * CLUSTER_BYTES, max: 3 * CLUSTER_BYTES + 511 }));
  const damage = fc.array(fc.tuple(inHeaderOrIndex, fc.nat(255)), { maxLength: 6, size: "max" });
  const results = new Map();
  for (const [changes, length] of fc.sample(fc.tuple(damage, fc.nat(2 * sound.length)), { seed: 1, numRuns: 500 })) {
    const damaged = Buffer.from(sound);
    for (const [at, byte] of changes) damaged[at] = byte;
    writeFileSync(join(directory, "last"), damaged.subarray(0, length));
    const next = withTablesOf(blank, join(directory, "last"));
    results.set(next.length, next);
  }
  expect(results.size).toBeGreaterThan(2);
  for (const next of results.values()) expect(isBlank(await layerFile("next", next))).toBe(true);
});
