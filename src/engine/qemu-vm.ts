import { setImmediate as afterAnswer } from "node:timers/promises";
import { listCommands } from "../guest/commands.ts";
import { growFileSystem } from "../guest/disk-size.ts";
import { Guest } from "../guest/guest.ts";
import { correctClock, readClockAndKeepAwake, thaw } from "../guest/system.ts";
import { type Countdown, freezeTimers, readTimers } from "../guest/timers.ts";
import { GIB, MIB } from "../schema/units.ts";
import { capture, type Running } from "./capture.ts";
import type { Compactor } from "./compact.ts";
import type { Costs, GuestReport, Save, SaveOptions, Vm } from "./engine.ts";
import { attachDisks, load, specOf } from "./load.ts";
import type { Qemu } from "./qemu/qemu.ts";
import type { Spares } from "./qemu/spares.ts";
import { findTimekeeper } from "./qemu/timekeeper.ts";
import { mappedMemory } from "./save.ts";
import { answerOf } from "./start.ts";
import { diskGiBOf, isRunnable, type Runnable, type SavedState, type StatePins } from "./state.ts";
import type { Storage } from "./storage.ts";
import type { WarmCache } from "./warm-cache.ts";

/** Up to this many written bytes, copying a disk's top layer is quicker than also saving the memory that goes with it. */
const COPY_UP_TO_BYTES = 16 * MIB;
const GROW_MS = 60_000;
const MAX_CLOCK_ERROR_MS = 250;

export interface VmParts {
  storage: Storage;
  spares: Spares;
  compactor: Compactor;
  warm: WarmCache;
}

export class QemuVm implements Vm {
  guest: Guest;
  readonly died: Promise<string>;
  readonly costs: Costs = {
    cpuMs: () => this.#qemu.process.cpuMs(),
    runnableMs: () => this.#qemu.process.runnableMs(),
    memoryBytes: () => this.#qemu.process.privateBytes(),
    diskBytes: () => (this.#hasSavedTops ? 0 : this.#qemu.directory.writtenBytes()),
  };
  readonly #parts: VmParts;
  readonly #owner: string;
  readonly #wokeWith: readonly Countdown[];
  #qemu: Qemu;
  readonly #grownToGiB = new Map<number, number>();
  /** Its top layers have just become saved files, and count among those. */
  #hasSavedTops = false;
  #die: (reason: string) => void = () => {};

  constructor(parts: VmParts, owner: string, { qemu, guest }: Running, wokeWith: readonly Countdown[] = []) {
    this.#wokeWith = wokeWith;
    this.#parts = parts;
    this.#owner = owner;
    this.guest = guest;
    this.died = new Promise((resolve) => {
      this.#die = resolve;
    });
    this.#qemu = qemu;
    qemu.onDeath(this.#die);
  }

  get id(): string {
    return this.#qemu.directory.id;
  }

  get alive(): boolean {
    return this.#qemu.alive;
  }

  async check(): Promise<GuestReport> {
    this.#qemu.directory.boundLog();
    const { clockErrorMs, keepAwake } = await readClockAndKeepAwake(this.guest);
    if (Math.abs(clockErrorMs) > MAX_CLOCK_ERROR_MS) correctClock(this.guest).catch(() => {});
    return {
      keepAwake: keepAwake && { text: keepAwake.text, ageMs: Math.max(0, Date.now() - keepAwake.file.modifiedMs) },
    };
  }

  readTimers(): ReturnType<Vm["readTimers"]> {
    return readTimers(this.guest);
  }

  async freezeTimers(signal: AbortSignal): ReturnType<Vm["freezeTimers"]> {
    const timekeeperAt = await findTimekeeper(mappedMemory(this.#qemu, this.guest.memoryMiB));
    const { timers, countdowns } = await freezeTimers(this.guest, this.#wokeWith, signal);
    return { timers, clock: { timekeeperAt, countdowns } };
  }

  async keepAwakeCommands(): Promise<string[]> {
    const commands = await listCommands(this.guest, { passive: true });
    return commands.filter(({ running, keepAwake }) => running && keepAwake).map(({ id }) => id);
  }

  async save(pins: StatePins, { keep, runsOn, ...options }: SaveOptions): Promise<Save> {
    const { storage, compactor } = this.#parts;
    const from = await compactor.readOnceMerged(pins, this.#owner);
    if (!from || !isRunnable(from)) throw new Error(`${this.#owner} runs, but has no saved memory.`);
    const untold = from.memory.grownDisks?.filter((disk) => this.#grownToGiB.get(disk) !== diskGiBOf(from, disk));
    from.memory.grownDisks = untold?.length ? untold : undefined;
    const { base } = from.memory;
    const copy = runsOn && keep === "files" && this.costs.diskBytes() <= COPY_UP_TO_BYTES;
    const memory = keep === "files" && (copy || !runsOn) ? "none" : "changes";
    // A smaller memory file must have room, and must free the disk of the one that it replaces.
    const mayShrink =
      !runsOn && !base.shared && !storage.disk.shortage(base.bytes) && (await storage.states.hasOneOwner(base));
    const running = { qemu: this.#qemu, guest: this.guest };
    const how = { ...options, memory, mayShrink, disks: copy ? "copy" : "take" } as const;
    const { state, synced } = await capture(storage, pins, running, from, how);
    // Layers that have been merged meanwhile must not come back, or they would be merged and stored a second time.
    const now = await pins.require(this.#owner);
    const disks = state.disks.map((disk, i) => ({
      ...disk,
      layers: disk.layers.toSpliced(0, from.disks[i]?.layers.length ?? 0, ...(now.disks[i]?.layers ?? [])),
    }));
    return { state: { ...state, disks }, synced };
  }

  async continue(): Promise<void> {
    // If the VM has died instead, `died` reports that.
    await this.#qemu.continue().catch(() => {});
    thaw(this.guest).catch(() => {});
  }

  async moveOnto(state: Runnable, commit: (vmId: string) => Promise<unknown>): Promise<void> {
    if (state.memory.clean && !this.#qemu.maps(state.memory.base.id)) return this.#replaceQemu(state, commit);
    await commit(this.id);
    this.#hasSavedTops = true;
    // It must not run on with them.
    await attachDisks(this.#parts.storage, this.#qemu, state).catch((error: unknown) => this.#qemu.fail(error));
    this.#hasSavedTops = false;
  }

  sleep(state: SavedState): void {
    this.#qemu.keepChannel(this.guest.channel.detach());
    this.#parts.warm.keep(this.#owner, this.#qemu, state);
  }

  async growDisk(disk: number, sizeGiB: number): Promise<void> {
    await this.#qemu.resizeDisk(disk, sizeGiB * GIB);
    await answerOf(this.#qemu, growFileSystem(this.guest, disk, sizeGiB), GROW_MS);
    this.#grownToGiB.set(disk, sizeGiB);
  }

  async reconnect(): Promise<void> {
    const guest = new Guest(this.guest, this.guest.defaults);
    guest.channel.open(await this.#qemu.connectChannel(), { midFrame: true });
    this.guest = guest;
    // A daemon that died during a save left the guest stopped and frozen.
    await this.#qemu.continue();
    thaw(guest).catch(() => {});
  }

  halt(halted: boolean): void {
    this.#qemu.process.kill(halted ? "SIGSTOP" : "SIGCONT");
  }

  disconnect(): void {
    this.#qemu.disconnect();
  }

  kill(): Promise<void> {
    return this.#qemu.kill();
  }

  destroy(): Promise<void> {
    return this.#parts.spares.discard(this.#qemu);
  }

  /** Swaps in a QEMU that maps the state's new memory file, so that later saves do not read all of that again. */
  async #replaceQemu(state: Runnable, commit: (vmId: string) => Promise<unknown>): Promise<void> {
    const { storage, spares } = this.#parts;
    let unwanted = await load(storage, spares, state, { stopped: true });
    try {
      const socket = await unwanted.connectChannel();
      await commit(unwanted.directory.id);
      this.guest.channel.detach()?.destroy();
      this.guest.channel.attach(socket);
      [this.#qemu, unwanted] = [unwanted, this.#qemu];
      this.#qemu.onDeath(this.#die);
      afterAnswer().then(() => spares.prepare(specOf(storage, state)));
    } finally {
      spares.discard(unwanted);
    }
  }
}
