/** Needs root, to become an ordinary user. SOAK_NODE names another Node's executable. */
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { packageRoot } from "../src/host/paths.ts";
import { run } from "../src/host/programs.ts";
import { ensureAssets } from "../src/setup/assets.ts";
import { ensurePackages } from "../test/support/packages.ts";
import { CACHE } from "./support/host-image.ts";
import { SUITE } from "./support/suite.ts";

const USER = "nobody";
const ON_EACH_FILE_SYSTEM = process.env.SOAK_SUITE ?? "test/lifecycle.test.ts";

async function copyOfCheckout() {
  const root = mkdtempSync(join(tmpdir(), "torpor-copy-"));
  onTestFinished(() => rmSync(root, { recursive: true }));
  await run("cp", ["-a", `${packageRoot}/.`, root]);
  return root;
}

async function expectSuiteToPass(wrapper: string[], cwd: string, env, files = SUITE) {
  const lines = [];
  const onOutput = (line) => lines.push(line) && console.log(line);
  const vitest = ["node", "node_modules/vitest/vitest.mjs", "run", ...files.split(" ")];
  await run("env", [...wrapper, ...vitest], { cwd, env: { NO_COLOR: "1", ...env }, onOutput, onLog: onOutput });
  expect(lines.join("\n")).toMatch(/Tests +\d+ passed/);
}

test("the suite passes as an ordinary user", async () => {
  const root = await copyOfCheckout();
  const { folders } = await ensureAssets(CACHE, console.log);
  const cache = mkdtempSync(join(root, "cache-"));
  await run("cp", ["-a", ...folders, cache]);
  await run("chown", ["-R", USER, root]);
  const become = ["setpriv", `--reuid=${USER}`, "--regid=nogroup", "--clear-groups"];
  await expectSuiteToPass(become, root, { PATH: process.env.PATH, HOME: root, TORPOR_CACHE_DIR: cache });
});

const onLoop = (type: string, options: string) =>
  `/sbin/mkfs.${type} -q "$disk"; mount -o ${options} "$disk" "$TMPDIR"`;

/** Debian has OpenZFS only as source. This older ZFS also counts a file's blocks late, and after compression. */
const ON_ZFS = `mount -t tmpfs none /run; mkdir /run/lock; mount -t tmpfs none /var/lib/zfs
  /sbin/zfs-fuse --no-daemon --no-kstat-mount --max-arc-size 512 --fuse-attr-timeout 1 --fuse-entry-timeout 1 &
  for try in $(seq 600); do /sbin/zpool list && break; sleep 0.1; done
  /sbin/zpool create -O compression=on -m "$TMPDIR" torpor "$disk"`;

test.each([
  ["xfs", "xfsprogs", onLoop("xfs", "loop")],
  ["btrfs", "btrfs-progs", onLoop("btrfs", "loop,compress=zstd")],
  ["fuse.zfs", "zfs-fuse", ON_ZFS],
])("sandboxes pause and resume with their home on %s", async (type, tools, mount) => {
  await ensurePackages([tools]);
  const dir = mkdtempSync(join(tmpdir(), "torpor-disk-"));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  // The mount and its server end with their namespaces, however the test does.
  const script = `set -ex; chmod 755 "$TMPDIR"; disk="$TMPDIR/disk"; truncate -s 20G "$disk"
    export TMPDIR="$TMPDIR/mounted"; mkdir "$TMPDIR"
    ${mount}
    test "$(findmnt --noheadings --output FSTYPE --target "$TMPDIR")" = ${type}; "$@"`;
  const wrapper = ["unshare", "--mount-proc", "--pid", "--kill-child", "sh", "-c", script, "sh"];
  await expectSuiteToPass(wrapper, packageRoot, { ...process.env, TMPDIR: dir }, ON_EACH_FILE_SYSTEM);
});

test("the suite passes on another Node", async () => {
  const node = process.env.SOAK_NODE ?? expect.unreachable("Set SOAK_NODE to the executable of the current Node LTS.");
  const cwd = await copyOfCheckout();
  const env = { PATH: `${dirname(node)}:${process.env.PATH}`, HOME: process.env.HOME, TORPOR_CACHE_DIR: CACHE };
  const fromSource = { npm_config_build_from_source: "true", npm_config_nodedir: dirname(dirname(node)) };
  await run("npm", ["rebuild", "better-sqlite3"], { cwd, env: { ...env, ...fromSource } });
  console.log(String(await run(node, ["--version"])));
  await expectSuiteToPass([], cwd, env);
});
