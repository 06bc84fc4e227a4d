import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { closeSync, openSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import type { Socket } from "node:net";
import { basename, dirname, join } from "node:path";
import type { Duplex, Readable } from "node:stream";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { z } from "zod";
import type { Line } from "../../guest/channel.ts";
import { syncPaths } from "../../host/sync.ts";
import { messageOf } from "../../schema/errors.ts";
import { newId } from "../../schema/ids.ts";
import { MIB } from "../../schema/units.ts";
import { ARCHES } from "./arch.ts";
import { joinCgroup } from "./cgroup.ts";
import { VmDirectory } from "./directory.ts";
import { bubblewrap, jailArguments } from "./jail.ts";
import { type BlockNode, hasCard, JAIL, layerNode, type Machine, qemuArguments } from "./machine.ts";
import type { MappedFiles } from "./mapped-files.ts";
import { Process } from "./processes.ts";
import { Qmp } from "./qmp.ts";

const START_TIMEOUT_MS = 120_000;
const MAX_DEVICE_STATE_BYTES = 16 * MIB;
const IO_RETRY_MS = 1000;
const OVERCOMMIT = "/proc/sys/vm/overcommit_memory";

const Drives = z.array(z.object({ inserted: z.object({ "node-name": z.string() }).optional() }));

export interface QemuSpec {
  machine: Machine;
  /** Mapped privately and never written. */
  memoryFile: string;
  /** The lowest layers of the first disk, lowest first. They are opened at once, so they must be no sandbox's own. */
  imageLayers: string[];
  /** Boots these at once, instead of waiting for a saved state. */
  boot?: { kernel: string; initramfs: string };
}

export interface DiskStack {
  /** Whether it lies on the `imageLayers`. */
  onImage: boolean;
  /** Its other immutable qcow2 files, lowest first. */
  layers: string[];
  /** An empty qcow2 image of the disk's size, which takes the VM's writes. */
  blank: Buffer;
}

/** One jailed QEMU process. It outlives the daemon. */
export class Qemu {
  readonly directory: VmDirectory;
  readonly process: Process;
  readonly memoryAddress: number;
  readonly #qmp: Qmp;
  /** A connection to the agent's port that no session is using. */
  #channel: Duplex | undefined;
  /** The one connection to its network card, which each session uses in turn. */
  #card: Duplex | undefined;
  /** The name of its memory file, unless it was adopted. */
  #memoryFile: string | undefined;
  #isNew = false;
  #state: "running" | "stopped" | "dead" | "disconnected" = "running";
  #cause = "";
  #watcher: (reason: string) => void = () => {};
  readonly #waiting = new Set<(error: Error) => void>();

  private constructor(directory: VmDirectory, process: Process, qmp: Qmp) {
    this.directory = directory;
    this.process = process;
    this.#qmp = qmp;
    this.memoryAddress = process.memoryAddress();
    qmp.on("close", () => this.#die(["its process ended", directory.logTail()].filter(Boolean).join(": ")));
    qmp.on("event", async (name) => {
      if (name === "SHUTDOWN") this.#die(await this.#whyHalted());
      // QEMU holds the guest's write and stops while the host's disk is full.
      if (name === "BLOCK_IO_ERROR") setTimeout(() => this.#retryIo(), IO_RETRY_MS).unref();
    });
  }

  static async start(root: string, mapped: MappedFiles, spec: QemuSpec): Promise<Qemu> {
    const { machine, memoryFile, imageLayers, boot } = spec;
    const directory = new VmDirectory(join(root, newId("vm")));
    let qemu: Process | undefined;
    try {
      directory.create();
      await mapped.give(directory, memoryFile);
      for (const [name, source] of Object.entries(boot ?? {})) directory.share(source, name);
      directory.makeWritable("devices");
      for (let disk = 0; disk < machine.disks; disk++) directory.makeWritable(`disk${disk}`);
      // So that what a running guest syncs to its disk can be found after a power cut.
      [qemu] = await Promise.all([launch(directory, machine, boot !== undefined), syncPaths([directory.path, root])]);
      const [channel] = await Promise.all([
        dial(directory, qemu, "channel"),
        joinCgroup(directory.id, qemu.pid, machine),
      ]);
      const started = await Qemu.#greet(directory, qemu, await dial(directory, qemu, "qmp"));
      [started.#channel, started.#memoryFile, started.#isNew] = [channel, basename(memoryFile), true];
      if (hasCard(machine)) await started.#connectCard();
      await started.#openImage(imageLayers);
      return started;
    } catch (cause) {
      const said = directory.logTail();
      await qemu?.end();
      await directory.remove();
      throw said ? new Error(`QEMU did not start: ${said}`, { cause }) : cause;
    }
  }

  /** Connects to a QEMU that is already running, and leaves its guest stopped. */
  static async adopt(directory: VmDirectory, process: Process): Promise<Qemu> {
    // A node that was out of touch with its database may have left it stopped.
    process.kill("SIGCONT");
    const adopted = await Qemu.#greet(directory, process, await directory.connect("qmp"));
    // Only a stop clears a frame that the last daemon had no room for, and the card sends no other until then.
    await adopted.stop();
    adopted.#card = await directory.connect("card").catch(() => undefined);
    return adopted;
  }

  static async #greet(directory: VmDirectory, process: Process, monitor: Socket): Promise<Qemu> {
    const qmp = new Qmp(monitor);
    await qmp.execute("qmp_capabilities");
    return new Qemu(directory, process, qmp);
  }

  get alive(): boolean {
    return this.#state === "running" || this.#state === "stopped";
  }

  /** Whether this is the memory file that it is known to map. */
  maps(blobId: string): boolean {
    return this.#memoryFile === blobId;
  }

  /** Calls `watcher`, in place of any earlier one, if QEMU ends by itself or has done so. */
  onDeath(watcher: (reason: string) => void): void {
    this.#watcher = watcher;
    if (this.#state === "dead") watcher(this.#cause);
  }

  /** Stops waiting for `work` if QEMU ends by itself first. */
  unlessItDies<T>(work: Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      this.#waiting.add(reject);
      work.then(resolve, reject).finally(() => this.#waiting.delete(reject));
      if (this.#state === "dead") reject(new Error(`the VM stopped: ${this.#cause}`));
    });
  }

  /** A connection to the agent's port. Only one works at a time. */
  async connectChannel(): Promise<Line> {
    const socket = this.#channel ?? (await this.directory.connect("channel"));
    this.#channel = undefined;
    return Object.assign(socket, { card: this.#card });
  }

  /** Keeps a connection for the next session, so that the guest is not told of a new one. */
  keepChannel(socket: Duplex | undefined): void {
    this.#channel = socket;
  }

  /** Gives the stopped VM its disks. If it has them already, those that it wrote to must have been saved since. */
  async attachDisks(disks: readonly DiskStack[]): Promise<void> {
    if (!this.#isNew) return this.#replaceDisks(disks);
    this.#isNew = false;
    for (const [disk, { blank }] of disks.entries())
      writeFileSync(this.directory.topLayer(disk), blank, { flag: "r+" });
    await Promise.all(disks.map((stack, disk) => this.#attach(disk, `disk${disk}`, stack)));
  }

  /** Tells the guest that one of its disks has this size, and makes it so. */
  async resizeDisk(disk: number, bytes: number): Promise<void> {
    const drive = Drives.parse(await this.#qmp.execute("query-block"))[disk];
    await this.#qmp.execute("block_resize", { "node-name": drive?.inserted?.["node-name"], size: bytes });
  }

  /** Loads the devices, and runs the guest unless it is to stay `stopped`. Its memory and disks must be in place. */
  async load(devices: Uint8Array, { stopped }: { stopped: boolean }): Promise<void> {
    writeFileSync(this.directory.file("devices"), devices, { flag: "r+" });
    const loaded = this.#event((name, { status }) => (stopped ? status === "completed" : name === "RESUME"));
    const events = { capabilities: [{ capability: "events", state: true }] };
    const asked = Promise.all([
      // A stop that comes before the load only keeps QEMU from running the guest afterwards.
      stopped && Promise.all([this.stop(), this.#qmp.execute("migrate-set-capabilities", events)]),
      this.#qmp.execute("migrate-incoming", { uri: `file:${JAIL.writable}/devices` }),
    ]);
    await this.unlessItDies(asked.then(() => loaded)).catch((cause: unknown) => {
      throw new Error(`QEMU could not load the saved state: ${this.#cause || messageOf(cause)}`, { cause });
    });
  }

  /** Stops the CPUs and flushes the disks. */
  async stop(): Promise<void> {
    if (this.alive) this.#state = "stopped";
    await this.#qmp.execute("stop");
  }

  async continue(): Promise<void> {
    if (this.alive) this.#state = "running";
    await this.#qmp.execute("cont");
  }

  /** Fails if the process was killed before this call. */
  async ping(): Promise<void> {
    await this.#qmp.execute("query-status");
    if (!this.alive) throw new Error("the VM's process ended");
  }

  /** Throws the error, unless the process has ended, which says more than a missing file in /proc does. */
  async explain(error: unknown): Promise<never> {
    await this.ping();
    throw error;
  }

  /** Everything but memory and disks. Despite its name, the command needs no Xen. */
  async saveDevices(): Promise<Buffer> {
    const file = this.directory.file("devices");
    await this.#qmp
      .execute("xen-save-devices-state", { filename: `${JAIL.writable}/devices`, live: false })
      .catch(async (error: unknown) => {
        // QEMU does not say why a write failed; the same write from here does.
        await writeFile(file, Buffer.alloc(MIB), { flag: "r+" });
        throw error;
      });
    if (statSync(file).size > MAX_DEVICE_STATE_BYTES) throw new Error("QEMU wrote too much device state");
    return readFileSync(file);
  }

  /** The end of the guest's kernel log. */
  async consoleTail(): Promise<string> {
    const read = this.#qmp.execute("ringbuf-read", { device: "console", size: 16384, format: "base64" });
    return Buffer.from(
      z
        .string()
        .catch("")
        .parse(await read.catch(() => "")),
      "base64",
    ).toString();
  }

  /** Ends a VM that must not run again, as though it had died. */
  fail(error: unknown): void {
    this.#die(`its disks could not be reopened: ${messageOf(error)}`);
    this.process.kill();
    this.#qmp.close();
  }

  /** Lets go of the process and leaves it running. */
  disconnect(): void {
    this.#state = "disconnected";
    this.#qmp.close();
    this.#channel?.destroy();
    this.#card?.destroy();
  }

  /** The signal is sent before this returns; the promise resolves once the process has gone. */
  async kill(): Promise<void> {
    const ended = this.process.end();
    this.disconnect();
    await ended;
  }

  async destroy(): Promise<void> {
    await this.kill();
    await this.directory.remove();
  }

  /** QEMU crashes on a frame that comes just after it has begun to listen, and every load sends one. So this waits. */
  async #connectCard(): Promise<void> {
    const accepted = this.#event((name) => name === "NETDEV_STREAM_CONNECTED");
    this.#card = await dial(this.directory, this.process, "card");
    await this.unlessItDies(accepted);
  }

  #event(isAwaited: (name: string, data: Record<string, unknown>) => boolean): Promise<void> {
    return new Promise((resolve) => this.#qmp.on("event", (name, data) => isAwaited(name, data) && resolve()));
  }

  #die(reason: string): void {
    if (!this.alive) return;
    [this.#state, this.#cause] = ["dead", reason];
    for (const reject of this.#waiting) reject(new Error(`the VM stopped: ${reason}`));
    this.#watcher(reason);
  }

  async #attach(disk: number, name: string, { onImage, layers }: DiskStack): Promise<void> {
    const below = this.#stack(name, layers, onImage ? "image" : null);
    const top = layerNode(`${JAIL.writable}/${name}`, below, { "node-name": `top${name}`, discard: "unmap" });
    await Promise.all([
      this.#qmp.execute("blockdev-add", top),
      this.#qmp.execute("qom-set", { path: `disk${disk}`, property: "drive", value: `top${name}` }),
    ]);
  }

  async #replaceDisks(disks: readonly DiskStack[]): Promise<void> {
    const written = [...disks.entries()].filter(([disk]) => this.directory.hasWritten(disk));
    if (written.length === 0) return;
    // QEMU lists its drives in the order of their devices.
    const drives = Drives.parse(await this.#qmp.execute("query-block"));
    const replace = async ([disk, stack]: [number, DiskStack]): Promise<void> => {
      const name = `disk${disk}-${randomBytes(6).toString("hex")}`;
      this.directory.makeWritable(name);
      writeFileSync(this.directory.file(name), stack.blank, { flag: "r+" });
      await this.#attach(disk, name, stack);
      await this.#qmp.execute("blockdev-del", { "node-name": drives[disk]?.inserted?.["node-name"] });
      // This comes last, so that a daemon which takes over after a crash can tell that it is yet to be done.
      this.directory.replaceTopLayer(disk, name);
    };
    await Promise.all(written.map(replace));
    await syncPaths([this.directory.path]);
  }

  #stack(name: string, layers: readonly string[], bottom: BlockNode): BlockNode {
    const files = layers.map((layer, i) => this.directory.share(layer, `${name}.${i}`));
    return files.reduce((backing, file) => layerNode(file, backing, { "read-only": true }), bottom);
  }

  async #openImage(layers: readonly string[]): Promise<void> {
    if (!layers.length) return;
    await this.#qmp.execute("blockdev-add", {
      ...(this.#stack("image", layers, null) as object),
      "node-name": "image",
    });
  }

  #retryIo(): void {
    if (this.#state === "running") this.continue().catch(() => {});
  }

  async #whyHalted(): Promise<string> {
    const panic = /Kernel panic[\x20-\x7e]{0,200}/.exec(await this.consoleTail())?.[0];
    return panic ? `the guest crashed (${panic})` : "the guest shut down or rebooted";
  }
}

/** Connects to a socket of a QEMU that is starting, as soon as that listens. */
async function dial(directory: VmDirectory, qemu: Process, name: string): Promise<Socket> {
  for (const deadline = performance.now() + START_TIMEOUT_MS; ; await sleep(1)) {
    try {
      return await directory.connect(name);
    } catch (cause) {
      if (!qemu.alive || performance.now() > deadline) throw new Error("QEMU ended or hung as it started", { cause });
    }
  }
}

async function launch(directory: VmDirectory, machine: Machine, boot: boolean): Promise<Process> {
  const jail = jailArguments({
    program: ARCHES[machine.arch].qemu,
    // QEMU reads this before it maps memory that the host has not reserved.
    readOnly: { [JAIL.readOnly]: directory.file("ro"), [OVERCOMMIT]: OVERCOMMIT },
    writable: { [JAIL.writable]: directory.file("rw") },
    home: dirname(dirname(directory.path)),
    kvm: machine.accel === "kvm",
    outlives: true,
  });
  const args = ["--info-fd", "3", ...jail, ...qemuArguments(machine, { name: directory.marker, boot })];
  const log = openSync(directory.file("log"), "a", 0o600);
  // A host that shuts down sends these to every process, and the daemon must still be able to save the VM.
  const blocked = ["--block-signal=TERM,INT,HUP", bubblewrap()];
  const bwrap = spawn("/usr/bin/env", [...blocked, ...args], {
    detached: true,
    env: {},
    stdio: ["ignore", log, log, "pipe"],
  });
  closeSync(log);
  bwrap.unref();
  const failed = new Promise<never>((_, reject) => bwrap.on("error", reject));
  const info = await Promise.race([failed, Promise.resolve().then(() => json(bwrap.stdio[3] as Readable))]);
  return new Process(z.object({ "child-pid": z.number() }).parse(info)["child-pid"]);
}
