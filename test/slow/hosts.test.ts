/** Hosts that are unlike the one that runs this. Making them takes root. */
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import Database from "better-sqlite3";
import { afterAll, expect, onTestFinished, test } from "vitest";
import { ARCHES } from "../../src/engine/qemu/arch.ts";
import { hostArch } from "../../src/host/arch.ts";
import { packageRoot } from "../../src/host/paths.ts";
import { run } from "../../src/host/programs.ts";
import { runAsRoot } from "../../src/setup/apt.ts";
import { defaultService, unitOf } from "../../src/setup/service.ts";
import { CLI, TestDaemon } from "../support/daemon.ts";
import { ensurePackages } from "../support/packages.ts";

const dir = mkdtempSync(join(tmpdir(), "torpor-hosts-"));
afterAll(() => rmSync(dir, { recursive: true }));

/** The doctor's checks by name, as root of a container that has this many ids, after `prelude` has run there. */
async function doctorInContainer(ids: number, prelude = "exec") {
  // Root gets its capabilities only from a program that starts after the ids are mapped.
  const mapped = ["sh", "-c", 'echo >&2; read go; exec "$@"', "sh"];
  const doctor = ["sh", "-c", `${prelude} "$@"`, "sh", process.execPath, CLI, "doctor", "--json", "--accel=tcg"];
  const child = spawn("unshare", ["--user", "--mount", ...mapped, ...doctor]);
  await once(child.stderr, "data");
  const write = 'echo "0 0 $1" > "/proc/$2/uid_map" && echo "0 0 $1" > "/proc/$2/gid_map"';
  await runAsRoot(["sh", "-c", write, "sh", `${ids}`, `${child.pid}`]).finally(() => child.stdin.end("\n"));
  return Object.fromEntries(JSON.parse(await text(child.stdout)).checks.map((check) => [check.name, check]));
}

test("a sandbox runs under root with 65,536 ids, no user namespaces, no FUSE, and only the chart's capabilities", async () => {
  const chart = readFileSync(join(packageRoot, "deploy/helm/torpor/templates/statefulset.yaml"), "utf8");
  const capabilities = /add: \[(.*)\]/.exec(chart)[1].toLowerCase().replaceAll(" ", "+");
  const { jail, sandbox } = await doctorInContainer(
    65536,
    `echo 0 > /proc/sys/user/max_user_namespaces && { [ ! -e /dev/fuse ] || mount --bind /dev/null /dev/fuse; } &&
      exec setpriv --bounding-set=-all,+${capabilities}`,
  );
  expect(jail).toMatchObject({ status: "ok" });
  expect(sandbox).toMatchObject({ status: "ok" });
});

test("the doctor names a container with too few ids", async () => {
  expect((await doctorInContainer(1000)).jail).toMatchObject({
    status: "fail",
    detail: expect.stringMatching(/65,536/),
  });
});

test("the doctor fails a QEMU that has the right version and cannot start a VM, with what it said", async () => {
  const bin = join(dir, "bin");
  await run("mkdir", [bin]);
  const script = '#!/bin/sh\n[ "$1" = --version ] && echo 10.0 || { echo no such accelerator >&2; exit 1; }\n';
  writeFileSync(join(bin, ARCHES[hostArch()].qemu), script, { mode: 0o755 });
  const child = spawn(process.execPath, [CLI, "doctor"], {
    env: { ...process.env, PATH: `${bin}:${process.env.PATH}` },
  });
  expect(await text(child.stdout)).toMatch(/^fail +sandbox +could not boot a VM: .*no such accelerator/m);
});

test("memory that this node cannot run is refused and kept, and its files are offered", async () => {
  const daemon = await new TestDaemon({ TORPOR_WARM_CACHE_MIB: "0" }).start();
  onTestFinished(() => daemon.destroy());
  const id = await daemon.create();
  await daemon.sh(id, "echo kept > file");
  await daemon.pause(id);
  const [{ machineVersions }] = daemon.query("select machineVersions from nodes");
  expect(daemon.stateOf(id).memory.machine.type).toContain(`-${machineVersions.split(" ").at(-1)},`);

  const db = new Database(join(daemon.home, "torpor.db"));
  const change = "update states set manifest = json_set(manifest, '$.memory.machine.type', ?) where holder = ?";
  db.prepare(change).run("pc-q35-99.0", id);
  db.close();
  await expect(daemon.resume(id)).rejects.toThrow(/pc-q35-99\.0, which this node's QEMU lacks.*from: "disk"/);
  expect((await daemon.sandbox(id)).status).toBe("PAUSED");
  await daemon.post(`sandboxes/${id}/resume`, { from: "disk" });
  expect(await daemon.sh(id, "cat file")).toBe("kept");
});

test.each([false, true])("systemd reads the unit, with odd paths as they are (a user's: %s)", async (user) => {
  await ensurePackages(["systemd"]);
  const unit = unitOf({ ...defaultService(user), home: '/srv/100% "my" $home' });
  writeFileSync(join(dir, "torpor.service"), unit);
  const said: string[] = [];
  await run("systemd-analyze", [user ? "--user" : "--system", "verify", join(dir, "torpor.service")], {
    env: { ...process.env, XDG_RUNTIME_DIR: dir, SYSTEMD_LOG_LEVEL: "debug" },
    onOutput: (line) => said.push(line.trim()),
    onLog: (line) => expect(line).not.toMatch(/torpor\.service:\d+/),
  });
  expect(said).toContain('Environment: TORPOR_HOME=/srv/100% "my" $home');
  expect(said.filter((line) => line.startsWith("Command Line:") && line.includes("dist/cli.cjs"))).toHaveLength(2);
  expect(unit.includes("systemctl --user")).toBe(user);
});
