/** What a node does as its memory or disk runs out. Its host has 4 GiB, so 512 MiB are kept for guests to grow into. */
import { beforeEach, describe, expect, test } from "vitest";
import { historyOf, MIB, refused } from "../support/checks.ts";
import { useMemoryDaemon } from "../support/memory-daemon.ts";

const daemon = useMemoryDaemon({ TORPOR_AUTO_SUSPEND_TIMEOUT_SECS: "1d" });
const isWarm = async (id) => (await daemon.sandbox(id)).warm;

/** Lets other programs take all but this much of the memory or the disk. */
function leaveFree(resource: "memory" | "disk", mebibytes: number) {
  const { memory, freeDiskBytes } = daemon.options;
  if (resource === "memory") daemon.host.availableBytes += mebibytes * MIB - memory().availableBytes;
  else daemon.host.diskBytes += mebibytes * MIB - freeDiskBytes();
}

async function holding(mebibytes: number, load = 0) {
  const id = await daemon.create();
  await daemon.mark(id, "kept");
  Object.assign(daemon.vm(id), { memoryBytes: mebibytes * MIB, load });
  await daemon.watch(2000);
  return id;
}

beforeEach(() => {
  Object.assign(daemon.host, { totalBytes: 4096 * MIB, availableBytes: 4096 * MIB });
});

test("a create is refused unless guests would still have room to grow, beside the memory that is to stay free", async () => {
  leaveFree("memory", 256 + 48 + 127);
  await refused(daemon.create({ memoryMiB: 128 }), "limit_exceeded", "lacks 1 MiB");
  leaveFree("memory", 256 + 48 + 128);
  await refused(daemon.create({ memoryMiB: 256 }), "limit_exceeded", "let its guests grow");
  await daemon.create({ memoryMiB: 128 });
});

test("the warm cache gives way first, then the longest idle sandbox, and never one that is at work and not growing", async () => {
  const [working, oldest, newer, paused] = [
    await holding(600, 1),
    await holding(600),
    await holding(600),
    await holding(600),
  ];
  await daemon.pause(paused);
  await daemon.watch(1000);
  expect(await isWarm(paused)).toBe(true);

  leaveFree("memory", 400);
  await daemon.watch(1000);
  expect([await isWarm(paused), await daemon.statusesOf(oldest, newer)]).toEqual([false, ["RUNNING", "RUNNING"]]);
  leaveFree("memory", 400);
  await daemon.watch(1000);
  expect([await isWarm(oldest), await daemon.statusesOf(oldest, newer)]).toEqual([false, ["PAUSED:idle", "RUNNING"]]);
  daemon.host.availableBytes = 700 * MIB;
  await daemon.watch(1000);
  expect(await daemon.statusesOf(newer, working)).toEqual(["PAUSED:idle", "RUNNING"]);
});

describe.for([
  ["memory", "memoryBytes", 600],
  ["disk", "diskBytes", 400],
] as const)("when %s is short", ([resource, cost, leftMiB]) => {
  const free = () => (resource === "memory" ? daemon.options.memory().availableBytes : daemon.options.freeDiskBytes());

  test.for([4, 100])(
    "a sandbox that takes %i MiB a second is suspended in time, says why, and carries on",
    async (rate) => {
      const [steady, growing] = [await holding(10, 1), await holding(10, 1)];
      const vm = daemon.vm(growing);
      leaveFree(resource, leftMiB);
      let least = free();
      for (let steps = 0; vm.alive && steps < 400; steps++) {
        vm[cost] += Math.round((rate * MIB) / 5);
        least = free();
        await daemon.watch(200);
      }
      expect(least).toBeGreaterThan(200 * MIB);
      leaveFree(resource, 300);
      await daemon.watch(5000);
      expect(await daemon.statusesOf(steady, growing)).toEqual(["RUNNING", `PAUSED:${resource}`]);
      expect((await daemon.sandbox(growing)).errorMessage).toContain(`short of ${resource}`);

      leaveFree(resource, 3000);
      await daemon.watch(2000);
      expect(await daemon.sandbox(growing)).toMatchObject({ status: "RUNNING", errorMessage: null });
      expect([(await historyOf(daemon, growing)).at(-1), await daemon.mark(growing)]).toEqual(["resumed:room", "kept"]);
    },
  );
});

test("a sandbox that waits for room stays paused if its user pauses it", async () => {
  const id = await holding(10, 1);
  const vm = daemon.vm(id);
  leaveFree("disk", 200);
  await daemon.watch(1000, () => {
    vm.diskBytes += 10 * MIB;
  });
  expect(await daemon.statusesOf(id)).toEqual(["PAUSED:disk"]);
  await daemon.pause(id);
  leaveFree("disk", 3000);
  await daemon.watch(5000);
  expect(await daemon.statusesOf(id)).toEqual(["PAUSED:user"]);
});
