/** KVM, cgroup v2 and Yama, none of which the machine that runs this needs to have. */
import { expect, test } from "vitest";
import { Witness } from "../test/reliability/support/witness.ts";
import { useHost } from "./support/host.ts";
import { SUITE } from "./support/suite.ts";

const host = useHost();

test("the lifecycle suite passes with KVM", async () => {
  const vitest = `node node_modules/vitest/vitest.mjs run --no-file-parallelism --reporter=verbose ${SUITE}`;
  expect(await host.sh(`cd /opt/torpor; TORPOR_ACCEL=kvm TEST_SLOWNESS=10 ${vitest}`, { echo: true })).toMatch(
    /Tests +\d+ passed/,
  );
});

test("an ordinary user's daemon under Yama's ptrace_scope=1 saves VMs that an earlier daemon started", async () => {
  const { api } = host;
  const settings = `-E TORPOR_HOST=0.0.0.0 -E TORPOR_API_KEY=${api.key} -E TORPOR_ACCEL=kvm -E TORPOR_CACHE_DIR=/opt/cache`;
  await host.sh(`echo 1 > /proc/sys/kernel/yama/ptrace_scope
    systemd-run --unit=own --uid=user -p KillMode=process -p Restart=always ${settings} torpor serve --home /home/user/torpor`);
  await host.healthy();
  const witness = await Witness.start(api, { cpuCores: 2 });
  await host.sh("systemctl kill --kill-whom=main --signal=KILL own");
  await host.healthy();

  await api.sh(witness.id, "head -c 60M /dev/zero | tail -n 1 > /dev/null");
  for (let cycle = 0; cycle < 3; cycle++) {
    expect((await api.pause(witness.id)).storedBytes).toBeLessThan(40 * 2 ** 20);
    await api.resume(witness.id);
    await witness.check();
  }
  const now = async () => Number(await host.sh("date +%s.%N"));
  const before = await now();
  const clocks = await api.sh(witness.id, "for cpu in 0 1; do taskset -c $cpu date +%s.%N; done");
  const times = [before - 1, ...clocks.split("\n").map(Number), (await now()) + 1];
  expect(times).toEqual(times.toSorted((a, b) => a - b));
  expect(await api.sh(witness.id, "sudo dmesg")).toMatch(/Hypervisor detected: KVM/);
});
