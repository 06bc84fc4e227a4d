/** The yardstick: the same guest in a plain QEMU with no jail, saved and restored by migration to a synced file. */
import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { copyFileSync, mkdtempSync, rmSync, statSync } from "node:fs";
import { rm } from "node:fs/promises";
import type { Socket } from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { DEFAULT_SIZE } from "../../src/engine/engine.ts";
import { ARCHES } from "../../src/engine/qemu/arch.ts";
import { connectSocket } from "../../src/engine/qemu/directory.ts";
import { commonVersion, type GuestCpu, type Host } from "../../src/engine/qemu/host.ts";
import { kernelArguments, type Machine, newMachine } from "../../src/engine/qemu/machine.ts";
import { Qmp } from "../../src/engine/qemu/qmp.ts";
import { warmUp } from "../../src/engine/templates.ts";
import { mountRoot, prepareKernel } from "../../src/guest/boot.ts";
import { startCommand } from "../../src/guest/commands.ts";
import { Guest } from "../../src/guest/guest.ts";
import { followOutput } from "../../src/guest/output.ts";
import { correctClock, thaw } from "../../src/guest/system.ts";
import { run } from "../../src/host/programs.ts";
import { syncPaths } from "../../src/host/sync.ts";
import { NAMESERVER } from "../../src/network/guest-side.ts";
import { TorporError } from "../../src/schema/errors.ts";
import { newId } from "../../src/schema/ids.ts";
import type { GuestAssets } from "../../src/setup/assets.ts";
import type { Subject } from "./subject.ts";

export interface Rig {
  host: Host;
  cpu: GuestCpu;
  assets: GuestAssets;
  /** On the same file system as the daemon's home. */
  scratch: string;
}

interface Live {
  qemu: ChildProcess;
  qmp: Qmp;
  guest: Guest;
}

export class Ordinary implements Subject {
  readonly directory: string;
  readonly #rig: Rig;
  readonly #machine: Machine;

  #state: string;
  #live: Live | undefined;
  #ended: Promise<unknown> = Promise.resolve();

  private constructor(rig: Rig, machine: Machine) {
    this.#rig = rig;
    this.#machine = machine;
    this.directory = mkdtempSync(join(rig.scratch, "ordinary-"));
    this.#state = join(this.directory, "state");
  }

  static async boot(rig: Rig, memoryMiB: number, moreArguments: string[] = []): Promise<Ordinary> {
    const { host, cpu } = rig;
    const vm = new Ordinary(
      rig,
      newMachine({ host, cpu, version: commonVersion(host, []) }, { cpuCores: 1, memoryMiB, disks: 1 }),
    );
    const { kernel, initramfs, baseDisk } = rig.assets;
    await run("qemu-img", [
      "create",
      "-f",
      "qcow2",
      "-F",
      "qcow2",
      "-b",
      baseDisk,
      join(vm.directory, "disk"),
      `${DEFAULT_SIZE.diskGiB}G`,
    ]);
    const boot = ["-kernel", kernel, "-initrd", initramfs, "-append", kernelArguments(vm.#machine)];
    const guest = await vm.#start([...boot, ...moreArguments]);
    await prepareKernel(guest, 1);
    await mountRoot(guest, DEFAULT_SIZE.diskGiB, NAMESERVER);
    await thaw(guest, { id: newId("sbx"), reason: "create", parentId: null });
    await warmUp(guest);
    return vm;
  }

  get live(): Live {
    if (!this.#live) throw new Error("The yardstick is paused.");
    return this.#live;
  }

  /** Another paused guest, with a disk of its own, that restores this one's saved memory. */
  copy(): Ordinary {
    const copy = new Ordinary(this.#rig, this.#machine);
    copyFileSync(join(this.directory, "disk"), join(copy.directory, "disk"));
    copy.#state = this.#state;
    return copy;
  }

  async pause(): Promise<void> {
    if (!this.#live) return;
    const { qmp } = this.#live;
    const completed = new Promise<void>((resolve, reject) => {
      qmp.on("event", (name, { status }) => {
        if (name === "MIGRATION" && status === "completed") resolve();
        if (name === "MIGRATION" && status === "failed") reject(new Error("The yardstick's migration failed."));
      });
    });
    await Promise.all([
      qmp.execute("migrate-set-capabilities", { capabilities: [{ capability: "events", state: true }] }),
      qmp.execute("migrate-set-parameters", { "max-bandwidth": 0 }),
      qmp.execute("stop"),
      qmp.execute("migrate", { uri: `file:${this.#state}` }),
      completed,
    ]);
    await syncPaths([this.#state, this.directory]);
    this.#end();
  }

  async resume(): Promise<void> {
    await correctClock(await this.#start(["-incoming", `file:${this.#state}`]));
    // So that the next save does not pay for emptying the file.
    if (this.#state.startsWith(this.directory)) void rm(this.#state);
  }

  /** Puts a new QEMU in its place, which waits to be given a state. */
  async replace(moreArguments: string[]): Promise<void> {
    this.#end();
    await this.#ended;
    await this.#start(["-incoming", "defer", ...moreArguments]);
  }

  async run(command: string): Promise<string> {
    const { guest } = this.live;
    let output = "";
    for await (const event of followOutput(guest, (await startCommand(guest, { command })).id)) {
      if (event.type === "exit" && event.exitCode !== 0) throw new Error(`${command} failed: ${output}`);
      if ("data" in event) output += event.data;
    }
    return output;
  }

  async savedBytes(): Promise<number> {
    return statSync(this.#state).blocks * 512;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#end();
    await this.#ended;
    rmSync(this.directory, { recursive: true, force: true });
  }

  #end(): void {
    this.#live?.qemu.kill("SIGKILL");
    this.#live?.guest.channel.detach()?.destroy();
    this.#live = undefined;
    for (const socket of ["qmp", "channel"]) rmSync(join(this.directory, socket), { force: true });
  }

  async #start(how: string[]): Promise<Guest> {
    const machine = this.#machine;
    const socket = (id: string): string[] => ["-chardev", `socket,id=${id},path=${id},server=on,wait=off`];
    const args = [
      ...["-nodefaults", "-no-user-config", "-display", "none", "-serial", "null", "-accel", machine.accel],
      ...["-machine", machine.type, "-cpu", machine.cpuModel, "-m", `${machine.memoryMiB}M`],
      // Otherwise a guest that was saved stopped would also be restored stopped.
      ...["-global", "migration.store-global-state=off"],
      ...[...socket("channel"), ...socket("qmp"), "-mon", "chardev=qmp,mode=control"],
      ...["-blockdev", "qcow2,node-name=none0,file.driver=file,file.filename=disk,file.locking=off"],
      ...["-netdev", "user,id=card,restrict=on"],
      ...machine.devices.flatMap((device) => ["-device", device]),
    ];
    // It ends with this process, however that ends.
    const command = ["--pdeathsig=KILL", ARCHES[machine.arch].qemu, ...args, ...how];
    const qemu = spawn("setpriv", command, { cwd: this.directory, stdio: ["ignore", "ignore", "inherit"] });
    this.#ended = once(qemu, "exit");
    const qmp = new Qmp(await dial(qemu, join(this.directory, "qmp")));
    const guest = new Guest(machine, this.#rig.assets.baseConfig);
    this.#live = { qemu, qmp, guest };
    qmp.on("close", () => guest.channel.close(new TorporError("internal", "The yardstick's QEMU ended.")));
    const channel = await dial(qemu, join(this.directory, "channel"));
    await qmp.execute("qmp_capabilities");
    guest.channel.open(channel, { midFrame: false });
    guest.channel.release();
    return guest;
  }
}

async function dial(qemu: ChildProcess, path: string): Promise<Socket> {
  for (; qemu.exitCode === null; await sleep(1)) {
    const socket = await connectSocket(path).catch(() => undefined);
    if (socket) return socket;
  }
  throw new Error("The yardstick's QEMU did not start.");
}
