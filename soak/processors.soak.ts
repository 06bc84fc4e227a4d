/** What a guest gets of its host's processor under KVM, and what KVM's page faults do to a save. */
import { beforeAll, expect, test } from "vitest";
import { MIB } from "../src/schema/units.ts";
import { Witness } from "../test/reliability/support/witness.ts";
import { useHost } from "./support/host.ts";
import { fillMemory } from "./support/memory.ts";

const SETTINGS = { TORPOR_AUTO_SUSPEND_TIMEOUT_SECS: "0", TORPOR_WARM_CACHE_MIB: "0", TORPOR_SHRINK_AFTER_SECS: "0" };
/** No Haswell has this feature. */
const NEWER = "adx";

const host = useHost({ cpuCores: 1, memoryMiB: 3072 });
const { api } = host;
beforeAll(() => host.installService(SETTINGS));

const field = (name: string) => `sed -n 's/^${name}\\s*: //p' /proc/cpuinfo | head -n 1`;
const flagsOf = async (id: string) => (await api.sh(id, field("flags"))).split(" ");

test("a guest has its host's processor, without nested virtualization or performance counters", async () => {
  const id = await api.create();
  expect(await api.sh(id, field("model name"))).toBe(await host.sh(field("model name")));
  expect(await host.sh(field("flags"))).toContain(" svm ");
  const flags = await flagsOf(id);
  expect(flags).toContain(NEWER);
  expect(flags).not.toContain("svm");
  expect(await api.sh(id, "ls /sys/bus/event_source/devices")).not.toMatch(/^cpu$/m);
  await api.remove(id);
});

test("pages that a guest only reads, from outside the page cache, are not saved again", async () => {
  const id = await api.create();
  // So much goes into a memory file, which the next VM maps.
  const check = await fillMemory(api, id, 160);
  await api.pause(id);
  const before = (await api.sandbox(id)).storedBytes;
  await host.sh("sync; echo 1 > /proc/sys/vm/drop_caches");
  await api.resume(id);
  await check();
  const copied = await host.sh(`for pid in $(cat /sys/fs/cgroup/torpor.slice/torpor-vm*/cgroup.procs); do
    awk '/^Size:/ { size = $2 } /^Anonymous:/ && size == 1024 * 1024 { print $2 }' /proc/$pid/smaps; done | sort -n | tail -n 1`);
  const added = (await api.pause(id)).storedBytes - before;
  // KVM copies only the pages that it has to wait for, and the host reads megabytes ahead.
  expect(added).toBeLessThan(Math.min(Number(copied) * 1024, 2 * MIB));
  await api.resume(id);
  await check();
  await api.remove(id);
});

test("on a processor that lacks a feature, a named model's memory resumes, and the host model's is refused", async () => {
  const own = await Witness.start(api);
  await api.pause(own.id);
  await host.installService({ ...SETTINGS, TORPOR_CPU_MODEL: "Opteron_G3" });
  const named = await Witness.start(api);
  expect(await flagsOf(named.id)).not.toContain(NEWER);

  host.cpu = `max,${NEWER}=off`;
  await host.reboot();
  await named.check();
  await expect(api.resume(own.id)).rejects.toThrow(new RegExp(`with ${NEWER}, which.*from: "disk"`));
  await api.resume(own.id, { from: "disk" });
  await own.checkDisk();
});
