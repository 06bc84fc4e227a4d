import { afterEach, expect, test } from "vitest";
import { until } from "./support/api.ts";
import { fillMemory, historyOf, idsOf, MIB, range, refused, startMemory } from "./support/checks.ts";
import { useClockedDaemon } from "./support/clocked.ts";

const MINUTE = 60_000;
const daemon = useClockedDaemon({ TORPOR_MAX_MEMORY_MIB: "5G", TORPOR_AUTO_SUSPEND_TIMEOUT_SECS: "1d" });
const statusesOf = (ids) => Promise.all(ids.map(async (id) => (await daemon.sandbox(id)).status));
const succeeded = async (calls) => {
  const results = await Promise.allSettled(calls);
  for (const { reason } of results) if (reason) expect(reason.code).toBe("limit_exceeded");
  return results.flatMap(({ value }) => value ?? []);
};
const limitedTo = async (name, limits) => daemon.as((await daemon.post("accounts", { name, limits })).apiKey);

afterEach(async () => {
  for (const id of await idsOf(daemon, "sandboxes")) await daemon.remove(id);
});

test.for([
  ["activeSandboxes", 2],
  ["cpuCores", 2],
  ["memoryMiB", 3000],
])("racing creates, resumes and forks cannot overshoot %s", async ([limit, value]) => {
  const account = await limitedTo(limit, { [limit]: value });
  const paused = await succeeded(range(6).map(() => account.create()));
  expect(paused).toHaveLength(2);
  await refused(account.create(), "limit_exceeded", limit);
  for (const id of paused) await account.pause(id);
  const racing = paused.flatMap((id) => [account.post(`sandboxes/${id}/fork`), account.resume(id), account.create()]);
  expect(await succeeded(racing)).toHaveLength(2);
  expect(await idsOf(account, "sandboxes?status=running,pending")).toHaveLength(2);
});

test("at the limit a resume, wake, fork or rollback is refused, and the sandbox stays paused and whole", async () => {
  const account = await limitedTo("one", { activeSandboxes: 1 });
  const id = await account.create({ autoSuspendSecs: 1 });
  const memory = await startMemory(account, id);
  await memory("whole");
  const { id: snapshotId } = await account.post(`sandboxes/${id}/snapshots`);
  await until(() => daemon.pass(1000).then(() => !daemon.pidOf(id)));
  const other = await account.create();
  for (const [action, body] of [
    ["resume"],
    ["resume?wait"],
    ["fork"],
    ["exec", { command: "true" }],
    ["rollback", { snapshotId }],
  ]) {
    await refused(account.post(`sandboxes/${id}/${action}`, body), "limit_exceeded", "activeSandboxes");
    expect(await account.sandbox(id)).toMatchObject({ status: "PAUSED", pausedBy: "idle", transition: null });
  }
  await daemon.patch("accounts/one", { limits: { activeSandboxes: 2 } });
  await refused(account.post(`sandboxes/${other}/fork`, { count: 2 }), "limit_exceeded", "2 more");
  expect([await memory(), await idsOf(account, "sandboxes")]).toEqual([
    "whole",
    expect.objectContaining({ length: 2 }),
  ]);
});

test("past the limit on stored bytes it can still pause and delete, which starts no VM and makes room", async () => {
  const account = await limitedTo("small", { storedBytes: 10 * MIB, activeSandboxes: 1 });
  const id = await account.create();
  await account.write(id, "file", Buffer.alloc(12 * MIB, 1));
  await refused(account.post(`sandboxes/${id}/checkpoints`), "limit_exceeded", "storedBytes");
  const { storedBytes } = await account.pause(id);
  await refused(account.create(), "limit_exceeded", "storedBytes");
  await refused(account.post("volumes", { name: "v", sizeGiB: 1 }), "limit_exceeded", "storedBytes");
  const before = daemon.blobBytes();
  await account.remove(id);
  expect(daemon.blobBytes()).toBeLessThanOrEqual(before - storedBytes);
  expect(await historyOf(account, id)).toEqual(["created:user", "paused:user", "terminated:user"]);
  await account.create();
});

test("a node that is short of memory suspends the longest idle that allow it, and otherwise refuses", async () => {
  const ids = [];
  for (const body of [{ autoSuspendSecs: 0 }, {}, {}, {}, {}]) {
    ids.push(await daemon.create(body));
    daemon.now += 1000;
  }
  await daemon.post(`sandboxes/${ids[1]}/holds`, { secs: 3600 });
  await daemon.sh(ids[2], "true");
  daemon.now += 1000;
  await refused(daemon.create({ memoryMiB: 6000 }), "limit_exceeded", "TORPOR_MAX_MEMORY_MIB");
  const newcomer = await daemon.create({ autoSuspendSecs: 0 });
  expect(await statusesOf(ids)).toEqual(["RUNNING", "RUNNING", "RUNNING", "PAUSED", "RUNNING"]);
  await daemon.sh(ids[3], "true");
  expect(await statusesOf([...ids, newcomer])).toEqual([
    "RUNNING",
    "RUNNING",
    "RUNNING",
    "RUNNING",
    "PAUSED",
    "RUNNING",
  ]);
  daemon.now += 1000;
  expect(await succeeded(range(4).map(() => daemon.create({ autoSuspendSecs: 0 })))).toHaveLength(2);
});

test("a timeout is the whole lifetime, paused or not, and can be changed or taken away", async () => {
  const ids = await Promise.all(range(4).map(() => daemon.create({ timeoutMinutes: 1.5 })));
  await daemon.pause(ids[1]);
  await daemon.pass(MINUTE);
  const { createdAt, expiresAt } = await daemon.patch(`sandboxes/${ids[2]}`, { timeoutMinutes: 2 });
  expect(Date.parse(expiresAt) - Date.parse(createdAt)).toBe(2 * MINUTE);
  await daemon.patch(`sandboxes/${ids[3]}`, { timeoutMinutes: null });
  await daemon.pass(MINUTE / 2 - 1);
  expect(await statusesOf(ids)).toEqual(["RUNNING", "PAUSED", "RUNNING", "RUNNING"]);
  await daemon.pass(1);
  expect(await statusesOf(ids)).toEqual(["TERMINATED", "TERMINATED", "RUNNING", "RUNNING"]);
  await daemon.restart();
  await daemon.pass(MINUTE);
  expect(await statusesOf(ids.slice(2))).toEqual(["TERMINATED", "RUNNING"]);
  expect(await daemon.sandbox(ids[1])).toMatchObject({ terminatedBy: "timeout", storedBytes: 0 });
});

test('`onTimeout: "pause"` keeps the state until a resume, and fires once', async () => {
  const id = await daemon.create({ timeoutMinutes: 1, onTimeout: "pause" });
  const memory = await startMemory(daemon, id);
  await memory("kept");
  await daemon.pass(MINUTE);
  expect(await daemon.sandbox(id)).toMatchObject({ status: "PAUSED", pausedBy: "timeout", expiresAt: null });
  await refused(daemon.exec(id, "true"), "sandbox_paused", "timeout");
  await daemon.resume(id);
  await daemon.pass(10 * MINUTE);
  expect(await memory()).toBe("kept");
});

test("a timeout that is set while the last one's pause is being written still fires", async () => {
  const id = await daemon.create({ timeoutMinutes: 1, onTimeout: "pause" });
  await fillMemory(daemon, id, 200);
  const pausing = daemon.pass(MINUTE);
  await until(() => daemon.sandbox(id).then(({ status, transition }) => transition || status === "PAUSED"));
  const { expiresAt } = await daemon.patch(`sandboxes/${id}`, { timeoutMinutes: 60 });
  await pausing;
  expect(await daemon.reaches(id, "PAUSED")).toMatchObject({ expiresAt });
});

test("a guest that has only just asked to stay awake is not suspended to make room", async () => {
  const id = await daemon.create();
  await daemon.sh(id, "echo 1h > /run/torpor/keep-awake");
  daemon.now += 1000;
  await refused(daemon.create({ memoryMiB: 5000 }), "limit_exceeded", "TORPOR_MAX_MEMORY_MIB");
  expect(await statusesOf([id])).toEqual(["RUNNING"]);
});
