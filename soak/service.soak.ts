/** `torpor service install` under a real systemd. */
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { Witness } from "../test/reliability/support/witness.ts";
import { useHost } from "./support/host.ts";

const SETTINGS = { TORPOR_AUTO_SUSPEND_TIMEOUT_SECS: "0" };

const host = useHost({ cpuCores: 1, memoryMiB: 3072 });
const { api } = host;

describe.each([
  ["root", "systemctl"],
  ["user", "runuser -u user -- env XDG_RUNTIME_DIR=/run/user/1000 systemctl --user"],
])("the service of %s", (who, systemctl) => {
  let witness: Witness;

  // The user gets a copy of root's home, since booting a kernel there again takes minutes.
  if (who === "user")
    beforeAll(async () => {
      await host.sh(`systemctl disable --now torpor; cd /home/user; mkdir -p .local/share
        cp -a /var/lib/torpor .local/share; chown -R user: .local`);
    });
  afterAll(() => api.remove(witness.id));

  async function expectSuspendedBy(stopAndStart: () => Promise<unknown>) {
    const drains = async () =>
      (await api.get(`events?sandboxId=${witness.id}`)).items.filter(({ cause }) => cause === "drain").length;
    const before = await drains();
    await stopAndStart();
    await host.healthy();
    expect(await drains()).toBe(before + 1);
    await witness.check();
  }

  test("is installed and started by one command", async () => {
    expect(await host.installService(SETTINGS, who)).toContain("Torpor serves at http://127.0.0.1:7466");
    witness = await Witness.start(api);
  });

  if (who === "root")
    test("gives each VM a cgroup with limits", async () => {
      const limits = await host.sh("cd /sys/fs/cgroup/torpor.slice; cat torpor-vm*/{memory.max,pids.max} | uniq");
      expect(limits.split("\n")).toEqual([`${(1024 + 8 + 1024) * 2 ** 20}`, "256"]);
    });

  test("leaves its VMs running through a crash, and when it is installed again", async () => {
    const { statusSince } = await api.sandbox(witness.id);
    for (const upset of [
      () => host.sh(`${systemctl} kill --kill-whom=main --signal=KILL torpor`),
      () => host.installService(SETTINGS, who),
    ]) {
      await upset();
      await host.healthy();
      expect(await api.sandbox(witness.id)).toMatchObject({ status: "RUNNING", statusSince });
      await witness.check();
    }
  });

  test("suspends them when it is stopped", () =>
    expectSuspendedBy(() => host.sh(`${systemctl} stop torpor; ${systemctl} start torpor`)));

  test("suspends them at a shutdown, and starts at the next boot with nobody logged in", () =>
    expectSuspendedBy(() => host.reboot()));
});
