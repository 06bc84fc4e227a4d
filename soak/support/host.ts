/** An emulated x86-64 machine that has KVM, systemd, AppArmor, cgroup v2 and Yama, and whose power can be cut. */

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { connect } from "node:net";
import { tmpdir } from "node:os";
import { basename, dirname, join } from "node:path";
import { afterAll, afterEach, beforeAll } from "vitest";
import { packageRoot } from "../../src/host/paths.ts";
import { findProgram, run } from "../../src/host/programs.ts";
import { ensureAssets } from "../../src/setup/assets.ts";
import { Api, until } from "../../test/support/api.ts";
import { freePort } from "../../test/support/free-port.ts";
import { CACHE, hostImage, SHELL_PORT } from "./host-image.ts";

const API_KEY = "the-emulated-hosts-key";
const PATIENCE_MS = 900_000;
/**
 * Whenever any emulated CPU restores its floating-point state, QEMU rewrites a flags word of the first one without a
 * lock (`cpu_clear_ignne`). That word also says whether nested paging is on, so a KVM guest on the first CPU sooner or
 * later resets itself or the whole machine. The machine therefore has one CPU more, and leaves the first idle.
 * `-icount`, which runs them all in one thread, is no cure: under it, a KVM guest deadlocks as it boots.
 */
const SPARE_FIRST_CPU = "isolcpus=0";

export class EmulatedHost {
  dir = mkdtempSync(join(tmpdir(), "torpor-host-"));
  /** The daemon that `installService` starts. */
  api = new Api("", API_KEY);
  /** Its processor, as QEMU names it, from the next boot on. */
  cpu = "max";
  #kernel;
  #qemu;
  #shellPort;

  constructor(public shape: { cpuCores: number; memoryMiB: number }) {}

  async prepare() {
    const { kernel, folders } = await ensureAssets(CACHE, console.log);
    this.#kernel = kernel;
    const view = {
      torpor: packageRoot,
      node: process.execPath,
      modules: join(dirname(kernel), "modules"),
      ...Object.fromEntries(folders.map((dir) => [`cache/${basename(dir)}`, dir])),
    };
    const binds = Object.entries(view).flatMap(([to, from]) => ["--ro-bind", from, `/mnt/${to}`]);
    const mke2fs = [findProgram("mke2fs"), "-q", "-t", "ext4", "-E", "assume_storage_prezeroed=1,root_owner=0:0"];
    const payload = [...mke2fs, "-d", "/mnt", join(this.dir, "payload"), "4G"];
    await run("bwrap", ["--dev-bind", "/", "/", "--tmpfs", "/mnt", "--dir", "/mnt/cache", ...binds, ...payload]);
    await run(mke2fs[0], [...mke2fs.slice(1), join(this.dir, "data"), "24G"]);
    const system = await hostImage(view.modules);
    await run("qemu-img", ["create", "-qf", "qcow2", "-F", "qcow2", "-b", system, join(this.dir, "root")]);
    this.#shellPort = await freePort();
    this.api.url = `http://127.0.0.1:${await freePort()}`;
  }

  async powerOn() {
    const forward = (from, to) => `hostfwd=tcp:127.0.0.1:${from}-:${to}`;
    const forwards = [forward(this.#shellPort, SHELL_PORT), forward(new URL(this.api.url).port, 7466)];
    const drive = (name, format) => ["-drive", `file=${name},format=${format},if=none,id=${name},cache=unsafe`];
    const args = [
      ["-nodefaults", "-display", "none", "-no-reboot", "-accel", "tcg", "-machine", "q35", "-cpu", this.cpu],
      ["-smp", `${this.shape.cpuCores + 1}`, "-m", `${this.shape.memoryMiB}`, "-serial", "file:console"],
      [
        "-kernel",
        this.#kernel,
        "-append",
        `root=/dev/nvme0n1 rootwait rw console=ttyS0 panic=-1 mitigations=off ${SPARE_FIRST_CPU}`,
      ],
      // The kernel needs no module for NVMe.
      [...drive("root", "qcow2"), "-device", "nvme,drive=root,serial=root"],
      ...["payload", "data"].map((name) => [...drive(name, "raw"), "-device", `virtio-blk-pci,drive=${name}`]),
      ["-netdev", `user,id=net,restrict=on,${forwards}`, "-device", "virtio-net-pci,netdev=net,romfile="],
    ].flat();
    const qemu = spawn("setpriv", ["--pdeathsig=KILL", "qemu-system-x86_64", ...args], {
      cwd: this.dir,
      stdio: "ignore",
    });
    this.#qemu = { process: qemu, exited: once(qemu, "exit") };
    await until(() => {
      if (qemu.exitCode !== null || /Failed to start.*soak/.test(this.#console()))
        throw new Error(`The emulated host did not boot: ${this.#console()}`);
      return /Reached target.*multi-user/.test(this.#console());
    }, PATIENCE_MS);
  }

  /** All that its kernel had not yet written to the disks is lost. */
  async cutPower() {
    this.#qemu?.process.kill("SIGKILL");
    await this.#qemu?.exited;
    rmSync(join(this.dir, "console"), { force: true });
  }

  async shutDown() {
    await this.sh("systemctl --no-block poweroff").catch(() => {});
    await this.#qemu.exited;
    await this.cutPower();
  }

  async reboot(stopping = this.shutDown()) {
    await stopping;
    await this.powerOn();
    await this.healthy();
  }

  /** Runs a script as root, and gives its output. */
  async sh(script: string, { echo = Boolean(process.env.TEST_LOG) } = {}) {
    const socket = connect(this.#shellPort, "127.0.0.1").setEncoding("utf8");
    socket.write(`(\nset -e\n${script}\n) </dev/null 2>&1; echo "exit $?"; exit\n`);
    let output = "";
    for await (const text of socket) {
      output += text;
      if (echo) process.stdout.write(text);
    }
    if (!output.endsWith("exit 0\n")) throw new Error(`${script}\nfailed: ${output.slice(-4000)}`);
    return output.slice(0, -"exit 0\n".length).trim();
  }

  /** Runs a command of Torpor's as `root` or `user`, with the environment that `su` gives. */
  torpor(who: string, args: string) {
    return this.sh(`runuser --login ${who} --command 'torpor ${args}'`);
  }

  /** Runs Torpor as a service of `root` or `user`, from this boot on. Gives what the command said. */
  async installService(env: Record<string, string> = {}, who = "root") {
    const settings = { TORPOR_HOST: "0.0.0.0", TORPOR_API_KEY: API_KEY, TORPOR_ACCEL: "kvm", ...env };
    const lines = Object.entries(settings).map(([name, value]) => `${name}=${value}`);
    const file = who === "root" ? "/etc/default/torpor" : `/home/${who}/.config/torpor/env`;
    await this.sh(`runuser -u ${who} -- mkdir -p ${dirname(file)}; printf '%s\\n' ${lines.join(" ")} > ${file}`);
    const said = await this.torpor(who, "service install");
    await this.sh("sync");
    return said;
  }

  healthy() {
    const ask = () => this.api.call("GET", "health", undefined, { signal: AbortSignal.timeout(5000) });
    return until(() => ask().catch(() => new Promise((resolve) => setTimeout(resolve, 500))), PATIENCE_MS);
  }

  #console() {
    return readFileSync(join(this.dir, "console"), { encoding: "utf8", flag: "a+" });
  }
}

/** One emulated host for the whole file. */
export function useHost(shape = { cpuCores: 2, memoryMiB: 4096 }) {
  const host = new EmulatedHost(shape);
  beforeAll(() => host.prepare().then(() => host.powerOn()));
  afterEach(async ({ task }) => {
    if (task.result?.state === "fail") console.error(await host.sh("journalctl --no-pager --lines=60").catch(String));
  });
  afterAll(async () => {
    await host.cutPower();
    rmSync(host.dir, { recursive: true, force: true });
  });
  return host;
}
