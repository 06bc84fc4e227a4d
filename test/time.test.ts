import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, test } from "vitest";
import { until } from "./support/api.ts";
import { ROOT } from "./support/checks.ts";
import { useDaemon } from "./support/suite.ts";
import { clockErrorMs, expectRightClock, pauseBusyGuest } from "./support/time.ts";

const PAUSE_MS = 5000;
const daemon = useDaemon();

const rightAgain = (id) => until(() => sleep(250).then(async () => (await clockErrorMs(daemon, id)) < 500));

test.concurrent("a busy guest comes back with the right clock, no stall and no backlog of timers", () =>
  pauseBusyGuest(daemon, PAUSE_MS));

test.concurrent("a create, fork, restore and rollback all start with the right clock", async () => {
  const id = await daemon.create();
  const { id: snapshotId } = await daemon.post(`sandboxes/${id}/snapshots`);
  const { id: checkpointId } = await daemon.post(`sandboxes/${id}/checkpoints`);
  await daemon.pause(id);
  await sleep(PAUSE_MS);
  for (const body of [{}, { snapshotId }, { checkpointId }]) await expectRightClock(daemon, () => daemon.create(body));
  await expectRightClock(daemon, async () => (await daemon.post(`sandboxes/${id}/fork`)).items[0].id);
  await expectRightClock(daemon, async () => (await daemon.post(`sandboxes/${id}/rollback`, { snapshotId })).id);
});

test.concurrent("a clock that has gone wrong, as after the host slept, is corrected", async () => {
  const id = await daemon.create();
  const pid = daemon.pidOf(id);
  process.kill(pid, "SIGSTOP");
  await sleep(3000);
  process.kill(pid, "SIGCONT");
  await rightAgain(id);
  await daemon.sh(id, "date -s '1 hour ago'", ROOT);
  await rightAgain(id);
});

test.concurrent("a command's timeout does not count the time that it was paused", async () => {
  const id = await daemon.create();
  const began = Date.now();
  const command = await daemon.background(id, "sleep 1000", { timeoutSecs: 4 });
  await daemon.pause(id);
  await sleep(PAUSE_MS);
  await daemon.resume(id);
  expect((await daemon.post(`sandboxes/${id}/commands/${command.id}/wait`)).timedOut).toBe(true);
  expect(Date.now() - began).toBeGreaterThan(PAUSE_MS + 3500);
});

test("an idle guest's QEMU is not woken by a timer that the guest no longer uses, and the guest keeps time", async () => {
  const id = await daemon.create();
  const wakeUps = () => Number(readFileSync(`/proc/${daemon.pidOf(id)}/schedstat`, "utf8").split(" ")[2]);
  await until(async () => {
    const before = wakeUps();
    await sleep(1000);
    return wakeUps() - before < 25;
  }, 20_000);
  const [start, end] = (await daemon.sh(id, "echo $EPOCHREALTIME; sleep 1; echo $EPOCHREALTIME")).split("\n");
  expect(end - start).toBeGreaterThan(0.9);
});
