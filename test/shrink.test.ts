import { afterEach, expect, test } from "vitest";
import { Witness } from "./reliability/support/witness.ts";
import { until } from "./support/api.ts";
import { damage, fillMemory, idsOf, MIB, refused } from "./support/checks.ts";
import { e2b, pointAt } from "./support/e2b.ts";
import { useDaemon } from "./support/suite.ts";

const daemon = useDaemon({ TORPOR_SHRINK_AFTER_SECS: "0.2", TORPOR_WARM_CACHE_MIB: "0" });

/** Files of random bytes that are quick to make. */
const write = (name, mebibytes) =>
  `head -c 1M /dev/urandom > /dev/shm/one; for i in $(seq ${mebibytes}); do echo /dev/shm/one; done | xargs cat > ${name}; rm /dev/shm/one; sync; cksum ${name}`;

async function shrunkMiB(id) {
  const isDone = ({ shrunk, memory, disks }) => shrunk?.includes((memory?.delta ?? disks[0].layers.at(-1)).id);
  await until(() => isDone(daemon.stateOf(id)), 200_000);
  return (await daemon.sandbox(id)).storedBytes / MIB;
}

const sleepAndShrink = (id) => daemon.pause(id).then(() => shrunkMiB(id));

afterEach(async () => {
  for (const list of ["sandboxes", "snapshots", "checkpoints", "volumes"])
    for (const id of await idsOf(daemon, list)) await daemon.delete(`${list}/${id}`);
  expect(daemon.log.splice(0).filter(({ level, msg }) => level >= 40 || /did not help/.test(msg))).toEqual([]);
});

test("a sleeper stores a file once, and gives it back when it is deleted", async () => {
  const witness = await Witness.start(daemon);
  const { id } = witness;
  const sum = await daemon.sh(id, write("file", 30));
  await daemon.sh(id, `${write("gone", 10)}; rm gone`);
  expect(await sleepAndShrink(id)).toBeLessThan(30 + 6);

  const [checkpoint] = (await daemon.get(`checkpoints?sandboxId=${id}`)).items;
  expect(checkpoint.sizeBytes / MIB).toBeLessThan(30 + 3);
  const billed =
    "select sum(storedBytes) as bytes from ledger where sandboxId = ? and kind = 'stored' and endedAt is null";
  expect(Number(daemon.query(billed, id)[0].bytes)).toBe(checkpoint.sizeBytes);

  await daemon.resume(id);
  await witness.checkDisk();
  await witness.check();
  expect(await daemon.sh(id, "cksum file; rm file")).toBe(sum);
  expect(await sleepAndShrink(id)).toBeLessThan(6);
  await daemon.resume(id);
  await witness.check();
});

test("a pause that kept only files gives back the deleted ones, and a large disk adds little", {
  tags: "slow",
}, async () => {
  const { id: checkpointId } = await daemon.post(`sandboxes/${await daemon.create()}/checkpoints`);
  const id = await daemon.create({ checkpointId, diskGiB: 40 });
  const sum = await daemon.sh(id, write("kept", 3));
  await daemon.sh(id, `${write("gone", 20)}; rm gone`);
  pointAt(daemon);
  await e2b.Sandbox.pause(id, { keepMemory: false });
  expect(daemon.stateOf(id).memory).toBeNull();
  expect(await shrunkMiB(id)).toBeLessThan(8);
  await daemon.resume(id);
  expect(await daemon.sh(id, "cksum kept")).toBe(sum);
});

test("a memory file of its own goes back onto its template's, compressed, and damage to that is refused", {
  tags: "slow",
}, async () => {
  const id = await daemon.create();
  const template = daemon.stateOf(id).memory.base.id;
  const sum = await daemon.sh(id, "yes $RANDOM | head -c 110M > /dev/shm/text; cksum /dev/shm/text");
  expect((await daemon.pause(id)).storedBytes).toBeGreaterThan(110 * MIB);
  expect(await shrunkMiB(id)).toBeLessThan(6);
  expect(daemon.stateOf(id).memory.base.id).toBe(template);
  await daemon.resume(id);
  expect(await daemon.sh(id, "cksum /dev/shm/text; rm /dev/shm/text; echo kept > file")).toBe(sum);
  await sleepAndShrink(id);
  const { memory, path } = daemon.stateOf(id);
  damage(path(memory.delta));
  await refused(daemon.resume(id), "state_damaged");
  await daemon.resume(id, { from: "disk" });
  expect(await daemon.sh(id, "cat file")).toBe("kept");
  daemon.log.length = 0;
});

test("a suspended sandbox's open stream and its volume carry on after it has been shrunk", {
  tags: "slow",
}, async () => {
  await daemon.post("volumes", { name: "data", sizeGiB: 1 });
  const id = await daemon.create({ volumes: [{ name: "data", path: "/data" }], idleWhen: "unused" });
  const sum = await daemon.sh(id, `${write("/data/gone", 12)} >/dev/null; rm /data/gone; ${write("/data/kept", 6)}`);
  const command = await daemon.background(id, "echo ready; read -r word; sleep 0.1; echo $word", { openStdin: true });
  const path = `sandboxes/${id}/commands/${command.id}`;
  const output = daemon.events("GET", `${path}/output?keepAwake=false`);
  while ((await output.next()).value.type !== "stdout");
  await daemon.patch(`sandboxes/${id}`, { autoSuspendSecs: 0.1 });
  await daemon.reaches(id, "PAUSED");
  await daemon.patch(`sandboxes/${id}`, { autoSuspendSecs: 0 });
  await shrunkMiB(id);
  await daemon.post(`${path}/stdin`, "awake\n");
  expect(`${(await output.next()).value.data}`).toBe("awake\n");
  await output.return();
  await daemon.remove(id);
  expect((await daemon.get("volumes/data")).storedBytes / MIB).toBeLessThan(6 + 4);
  const reader = await daemon.create({ volumes: [{ name: "data", path: "/data" }] });
  expect(await daemon.sh(reader, "cksum /data/kept")).toBe(sum);
});

test("a fork does not copy what it shares, and takes it over once nothing else needs it", {
  tags: "slow",
}, async () => {
  const source = await daemon.create();
  const filled = await fillMemory(daemon, source, 10);
  await daemon.sh(source, write("shared", 8));
  const [{ id }] = (await daemon.post(`sandboxes/${source}/fork`)).items;
  const sum = await daemon.sh(id, `rm shared; ${write("own", 8)}`);
  expect(await sleepAndShrink(id)).toBeLessThan(8 + 6);
  await daemon.remove(source);
  await until(() => daemon.stateOf(id).memory.earlier.length === 0, 200_000);
  expect(await shrunkMiB(id)).toBeLessThan(10 + 8 + 6);
  await daemon.resume(id);
  expect([await daemon.sh(id, filled.check), await daemon.sh(id, "cksum own")]).toEqual([filled.sum, sum]);
});

test("a snapshot's memory is compressed while no running sandbox builds on it", { tags: "slow" }, async () => {
  const witness = await Witness.start(daemon);
  await daemon.sh(witness.id, "yes | head -c 10M > /dev/shm/text");
  const snapshot = await daemon.post(`sandboxes/${witness.id}/snapshots`);
  await daemon.remove(witness.id);
  const sizeNow = async () => (await daemon.get(`snapshots/${snapshot.id}`)).sizeBytes;
  await until(async () => (await sizeNow()) < snapshot.sizeBytes - 10 * MIB);
  const copy = witness.copy(await daemon.create({ snapshotId: snapshot.id }));
  await daemon.post(`sandboxes/${copy.id}/snapshots`);
  await until(async () => (await sizeNow()) > 10 * MIB);
  await sleepAndShrink(copy.id);
  await daemon.resume(copy.id);
  await copy.check();
});
