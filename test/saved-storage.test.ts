import { randomBytes } from "node:crypto";
import { afterEach, beforeAll, expect, test, vi } from "vitest";
import { until } from "./support/api.ts";
import { DROP_CACHES, fillMemory, idsOf, MANY_ROUNDS, MIB, ROOT, range, startMemory } from "./support/checks.ts";
import { useDaemon } from "./support/suite.ts";

const daemon = useDaemon();
let emptyBytes;

const eventually = (check) => vi.waitFor(check, { timeout: 60_000 });
const ownLayers = (holder) => daemon.stateOf(holder).disks[0].layers.filter(({ shared }) => !shared).length;
const cycle = (id) => daemon.pause(id).then(() => daemon.resume(id));

beforeAll(() => {
  emptyBytes = daemon.blobBytes();
});

afterEach(async () => {
  for (const list of ["sandboxes", "snapshots", "checkpoints"]) {
    for (const id of await idsOf(daemon, list)) await daemon.delete(`${list}/${id}`);
  }
  await eventually(() => expect(daemon.blobBytes()).toBe(emptyBytes));
  expect(daemon.log.filter(({ level }) => level >= 40)).toEqual([]);
});

test("storedBytes is what the sandbox alone has on disk, and what a delete frees", async () => {
  const id = await daemon.create();
  await daemon.sh(id, "yes | head -c 10M > file; sync");
  expect((await daemon.sandbox(id)).storedBytes).toBeGreaterThan(10 * MIB);
  await daemon.pause(id);
  const agrees = async () => expect((await daemon.sandbox(id)).storedBytes).toBe(daemon.blobBytes() - emptyBytes);
  await eventually(agrees);
  const snapshot = await daemon.post(`sandboxes/${id}/snapshots`);
  expect([snapshot.sizeBytes, (await daemon.sandbox(id)).storedBytes]).toEqual([daemon.blobBytes() - emptyBytes, 0]);
  await daemon.delete(`snapshots/${snapshot.id}`);
  await agrees();
  await daemon.remove(id);
  expect(daemon.blobBytes()).toBe(emptyBytes);
});

test.each(["snapshot", "checkpoint"])(
  "the calls right after a %s count it once, and do not change it",
  async (type) => {
    const id = await daemon.create();
    await daemon.sh(id, "yes | head -c 70M > file; echo before > note; sync");
    const saved = await daemon.post(`sandboxes/${id}/${type}s`);
    const [{ storedBytes }] = await Promise.all([daemon.sandbox(id), daemon.sh(id, "echo after > note; sync")]);
    // The file is now shared with what was saved, and only a checkpoint leaves the memory to the sandbox.
    const memory = type === "snapshot" ? 0 : daemon.blobBytes() - emptyBytes - saved.sizeBytes;
    expect(storedBytes - memory).toBeLessThan(10 * MIB);
    const copy = await daemon.create({ [`${type}Id`]: saved.id });
    expect([await daemon.sh(copy, "cat note"), await daemon.sh(id, "cat note")]).toEqual(["before", "after"]);
  },
);

test("merged layers keep scattered writes, zeros and discards, for the sandbox and for what was saved from it", async () => {
  const first = await daemon.create();
  const model = randomBytes(4 * MIB);
  await daemon.write(first, "/tmp/data", model);
  // The layers that get merged then differ in their disk's size.
  const checkpointId = (await daemon.post(`sandboxes/${first}/checkpoints`)).id;
  const id = await daemon.create({ checkpointId, diskGiB: 7 });
  const saved = [[{ checkpointId }, Buffer.from(model)]];
  for (const round of range(24)) {
    const [at, zeroAt] = [(round * 370_001) % (4 * MIB - 10), ((round * 7) % 16) * 256 * 1024];
    const zero = round % 2 ? "--zero-range" : "--punch-hole";
    model.fill(0, zeroAt, zeroAt + 128 * 1024).write(`round${round}`, at);
    const script = `fallocate ${zero} -o ${zeroAt} -l 128K data; printf round${round} | dd of=data bs=1 seek=${at} conv=notrunc`;
    await daemon.sh(id, round % 12 ? script : `${script}; sync; fstrim /`, { ...ROOT, cwd: "/tmp" });
    if (round % 9 === 0)
      saved.push([{ snapshotId: (await daemon.post(`sandboxes/${id}/snapshots`)).id }, Buffer.from(model)]);
    await cycle(id);
  }
  await until(() => ownLayers(id) <= 8);
  await cycle(id);
  for (const [origin, content] of [...saved, [undefined, model]]) {
    const reader = origin ? await daemon.create(origin) : id;
    await daemon.sh(reader, DROP_CACHES, ROOT);
    expect((await daemon.read(reader, "/tmp/data")).equals(content)).toBe(true);
  }
});

test("layers that are merged during a save are not brought back by it", async () => {
  const id = await daemon.create();
  const snapshot = async () => (await daemon.post(`sandboxes/${id}/snapshots`)).id;
  const layersOf = (holder) => daemon.stateOf(holder).disks[0].layers.map((layer) => layer.id);
  // These are large enough that the next save begins before they have been merged.
  for (const round of range(4)) await daemon.sh(id, `yes | head -c 6M > ${round}`).then(snapshot);
  const pid = daemon.pidOf(id);
  process.kill(pid, "SIGSTOP");
  const saving = snapshot();
  await until(() => ownLayers(id) === 1);
  const merged = layersOf(id);
  process.kill(pid, "SIGCONT");
  expect(layersOf(await saving).slice(0, merged.length)).toEqual(merged);
});

test("a large difference is folded into a memory file, under a running VM too, but not for a snapshot", async () => {
  const id = await daemon.create();
  const memory = await startMemory(daemon, id);
  const template = daemon.stateOf(id).memory.base.id;
  const filled = await fillMemory(daemon, id, 70);
  const snapshot = await daemon.post(`sandboxes/${id}/snapshots`);
  await cycle(id);
  await memory("while folding");
  await until(() => daemon.stateOf(id).memory.base.id !== template);
  expect(daemon.stateOf(snapshot.id).memory.base.id).toBe(template);
  for (const round of range(2)) await memory(round).then(() => cycle(id));
  expect(daemon.stateOf(id).memory.delta.size).toBeLessThan(16 * MIB);
  expect([await memory(), await daemon.sh(id, filled.check)]).toEqual(["while folding 1 2", filled.sum]);
});

test("a very large one is written as a memory file at once, by a snapshot as by a pause", async () => {
  const id = await daemon.create();
  const filled = await fillMemory(daemon, id, 120);
  const { id: snapshotId } = await daemon.post(`sandboxes/${id}/snapshots`);
  expect(daemon.stateOf(snapshotId).memory.delta.size).toBeLessThan(MIB);
  const refilled = await fillMemory(daemon, id, 130);
  await cycle(id);
  expect(await daemon.sh(id, filled.check)).toBe(refilled.sum);
  expect(await daemon.sh(await daemon.create({ snapshotId }), filled.check)).toBe(filled.sum);
});

test("idle cycles level off", MANY_ROUNDS, async () => {
  const id = await daemon.create();
  const used = [];
  for (const _ of range(100)) used.push((await daemon.pause(id)).storedBytes, (await daemon.resume(id)).storedBytes);
  expect(Math.max(...used.slice(100))).toBeLessThan(Math.max(...used.slice(0, 100)) + 2 * MIB);
  expect(await idsOf(daemon, `checkpoints?sandboxId=${id}`)).toHaveLength(1);
  // Its own, and the spares.
  await eventually(() => expect(daemon.vms().length).toBeLessThanOrEqual(9));
});
