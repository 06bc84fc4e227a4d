/** Bubblewrap under the profile that AppArmor ships for it, and that Ubuntu loads from 25.04 on. */
import { beforeAll, expect, test } from "vitest";
import { useHost } from "./support/host.ts";

const host = useHost({ cpuCores: 1, memoryMiB: 3072 });
beforeAll(async () => {
  await host.sh(`apparmor_parser --replace /usr/share/apparmor/extra-profiles/bwrap-userns-restrict
    mkdir -p /root/.cache; ln -s /opt/cache /root/.cache/torpor`);
});

async function doctor(who: string) {
  const { checks } = JSON.parse(await host.torpor(who, "doctor --json --accel kvm || true"));
  return Object.fromEntries(checks.map((check) => [check.name, check]));
}

test.each(["root", "user"])("the doctor names AppArmor to %s, and after set-up a sandbox runs", async (who) => {
  expect((await doctor(who)).jail).toMatchObject({
    status: "fail",
    detail: expect.stringMatching(/AppArmor.*torpor setup/),
  });
  expect(await host.torpor(who, "setup")).toContain("its AppArmor profile");
  expect(await doctor(who)).toMatchObject({ jail: { status: "ok" }, sandbox: { status: "ok" } });
});

test("only its owner may run a copy of bubblewrap, and set-up renews one that is out of date", async () => {
  await expect(host.sh("runuser -u nobody -- /usr/local/libexec/torpor/bwrap-1000 --version")).rejects.toThrow(
    "Permission denied",
  );
  await host.sh("echo >> /usr/bin/bwrap");
  await host.torpor("user", "setup");
  await host.sh("cmp /usr/bin/bwrap /usr/local/libexec/torpor/bwrap-1000");
});
