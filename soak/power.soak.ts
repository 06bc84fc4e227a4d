/** Torpor under its systemd unit, with KVM, on a machine that is treated roughly. */
import { setTimeout as sleep } from "node:timers/promises";
import { beforeAll, expect, test } from "vitest";
import { Witness } from "../test/reliability/support/witness.ts";
import { useHost } from "./support/host.ts";
import { fillMemory } from "./support/memory.ts";

const CUTS = Number(process.env.SOAK_POWER_CUTS ?? 5);

const host = useHost({ cpuCores: 1, memoryMiB: 3072 });
const { api } = host;
beforeAll(() => host.installService({ TORPOR_AUTO_SUSPEND_TIMEOUT_SECS: "0" }));

const qemus = () => host.sh("cat /sys/fs/cgroup/torpor.slice/torpor-vm*/cgroup.procs");

test("memory that the host has swapped out is saved", async () => {
  await host.sh("fallocate -l 1G /srv/swap; chmod 600 /srv/swap; mkswap /srv/swap; swapon /srv/swap");
  const id = await api.create();
  const check = await fillMemory(api, id, 48);
  await host.sh("echo 2G > /sys/fs/cgroup/torpor.slice/memory.reclaim || true");
  const swappedKiB = await host.sh(`for pid in $(echo "${await qemus()}"); do grep VmSwap /proc/$pid/status; done`);
  expect(Math.max(...swappedKiB.match(/\d+/g).map(Number))).toBeGreaterThan(48 * 1024);
  await api.pause(id);
  await api.resume(id);
  await check();
  await api.remove(id);
  await host.sh("swapoff /srv/swap");
});

test(`after each of ${CUTS} power cuts, every acknowledged pause resumes and what ran comes back`, async () => {
  let running = await Witness.start(api);
  const busy = await Witness.start(api);
  const last = await Witness.start(api);
  for (let cut = 0; cut < CUTS; cut++) {
    await api.pause(running.id);
    await api.resume(running.id);
    const saved = running.copy();
    await running.check();
    await running.sync();

    // One sandbox is caught somewhere in a cycle, and the power goes the moment that another's pause is acknowledged.
    let acknowledged = 0;
    const cycling = (async () => {
      for (;;) {
        await api.resume(busy.id);
        await busy.check();
        await api.pause(busy.id);
        acknowledged = busy.marks.length;
      }
    })().catch(() => {});
    while (!acknowledged) await Promise.race([sleep(100), cycling.then(() => expect.unreachable())]);
    await sleep(Math.random() * 3000);
    await api.pause(last.id);
    await host.reboot(host.cutPower());
    await cycling;

    expect(await api.sandbox(last.id)).toMatchObject({ status: "PAUSED" });
    await api.resume(last.id);
    await last.checkDisk();
    await last.check();

    await api.resume(busy.id, { from: "saved" });
    for (const mark of busy.marks.slice(acknowledged)) busy.doubtful.add(mark);
    await busy.check();

    const from = cut % 2 ? "disk" : "saved";
    await api.reaches(running.id, "ERROR");
    expect(await api.resume(running.id, from === "saved" ? { from } : {})).toMatchObject({ recoveredFrom: from });
    await (from === "saved" ? saved : running).checkDisk();
    if (from === "disk") await api.remove(running.id);
    running = from === "saved" ? saved : await Witness.start(api);
    await running.check();
    console.log(`power cut ${cut + 1}: nothing acknowledged was lost`);
  }
});
