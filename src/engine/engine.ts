/**
 * All that the rest of Torpor knows of virtual machines: how to start one from a saved state, and how to save one.
 * qemu-engine.ts is the real engine. The tests of the lifecycle's rules have another, which has no VMs.
 */

import type { Guest, GuestDefaults } from "../guest/guest.ts";
import type { Identity, Mount } from "../guest/system.ts";
import type { Countdown, FrozenTimers, GuestTimers } from "../guest/timers.ts";
import type { CommandLine } from "../schema/commands.ts";
import type { Tx } from "../store/store.ts";
import type { Host, Runnable, SavedState, StatePins, States } from "./state.ts";

export interface Size {
  cpuCores: number;
  memoryMiB: number;
  diskGiB: number;
}

export const DEFAULT_SIZE: Size = { cpuCores: 1, memoryMiB: 1024, diskGiB: 5 };

/** A machine's size, and for how many volumes it needs room beside the disks that it starts with. */
export type Hardware = Size & { moreDisks?: number };

/** What it takes to move on the clock of a guest that was frozen by `Vm.freezeTimers`. It can be stored as JSON. */
export interface StoppedClock {
  timekeeperAt: number[];
  countdowns: Countdown[];
}

export interface StartOptions {
  /** The holder under which the caller stores this state, and each later one of this VM. */
  owner: string;
  /** The session that was open when this very state was saved. A new one starts unless given. */
  session?: Guest | undefined;
  /** Makes the VM a new machine, with its own name and random bytes. Without it, the saved one carries on. */
  identity?: Identity | undefined;
  /** One for each disk after the first. */
  volumes: readonly Mount[];
  /** Lets the time since the save pass for the guest. `uptimeMs` is asked just before it runs. */
  catchUp?: { clock: StoppedClock; uptimeMs(): number } | undefined;
}

export interface SaveOptions {
  /** `files` leaves the memory out. */
  keep: "all" | "files";
  /** Whether the VM is to run on afterwards. It may then save its memory though only its files were asked for. */
  runsOn: boolean;
  /** The node is running out of room, so a guest that does not answer is not waited for long. */
  hurry?: boolean;
  /** Once it aborts, the VM is not touched again. */
  signal?: AbortSignal | undefined;
}

export interface Save {
  state: SavedState;
  /** False if the guest did not write its files out first, so that its newest writes are only in its memory. */
  synced: boolean;
}

/** What a VM costs its host. */
export interface Costs {
  cpuMs(): number;
  /** The time that it has spent on a core or waiting for one. */
  runnableMs(): number;
  /** The memory that is its alone, which is the most that a save must write. */
  memoryBytes(): number;
  /** What it has written to its disks since it was last saved. */
  diskBytes(): number;
}

export interface GuestReport {
  /** What was last written to its keep-awake file, and how long ago. */
  keepAwake: { text: string; ageMs: number } | null;
}

/** One running guest. It outlives the daemon. */
export interface Vm {
  /** Names it to a later daemon. */
  readonly id: string;
  readonly guest: Guest;
  readonly costs: Costs;
  readonly alive: boolean;
  /** Resolves with the reason if it ends by itself. */
  readonly died: Promise<string>;
  /** Asks the guest how it is, and corrects its clock if that has drifted. This is not a use of it. */
  check(): Promise<GuestReport>;
  /** What the guest's processes are waiting for. This is not a use of it. */
  readTimers(): Promise<GuestTimers>;
  /** The same, as it freezes them for a save. Until that, only `continue` lets them run again. */
  freezeTimers(signal: AbortSignal): Promise<{ timers: FrozenTimers; clock: StoppedClock }>;
  /** The ids of the running commands that keep it awake. */
  keepAwakeCommands(): Promise<string[]>;
  /** Stops the guest and writes its state, synced. It stays stopped, whether that succeeds or not. */
  save(pins: StatePins, options: SaveOptions): Promise<Save>;
  /** Runs on after a save, whether that succeeded or not. */
  continue(): Promise<void>;
  /**
   * A VM that has saved its memory needs this before it runs on. `commit` must store the state as its owner's, together
   * with the id that the VM then has.
   */
  moveOnto(state: Runnable, commit: (vmId: string) => Promise<unknown>): Promise<void>;
  /** Lets go of a VM whose save has been stored. Its session stays open, and the engine may keep it warm. */
  sleep(state: SavedState): void;
  /** Makes one of its disks this large; the root is 0. Its owner's stored state must have that size already. */
  growDisk(disk: number, sizeGiB: number): Promise<void>;
  /** Starts a new session in place of one that has ended. */
  reconnect(): Promise<void>;
  /** Halts it from outside, so that nothing under way can make it run, or undoes that. */
  halt(halted: boolean): void;
  /** Leaves it running for the next daemon. */
  disconnect(): void;
  /** Ends it and leaves its disks, for `Engine.rescueFiles`. */
  kill(): Promise<void>;
  /** Ends it and deletes what it has not saved. This never fails. */
  destroy(): Promise<void>;
}

/** What is left of the VMs that the last daemon ran. */
export interface Leftovers {
  /** When they were last known to run. */
  lastSeenAt: number;
  has(vmId: string): boolean;
  /** Takes over one that is still running, with a new session. One that is not is ended, and this says why. */
  adopt(vmId: string, owner: string): Promise<Vm | { reason: string; wasRunning: boolean }>;
  removeAllBut(vmIds: ReadonlySet<string | null>): Promise<void>;
}

/** Stopped VMs that are kept only to make starts quicker. Any of them may go at any moment. */
export interface Cache {
  /** Whether the owner's next resume would find its VM waiting. */
  has(owner: string): boolean;
  drop(owner: string): Promise<void>;
  /** The memory that dropping them all would free. */
  readonly bytes: number;
  /** Drops the oldest until `bytes` are free, or none is left. VMs that are already being ended are waited for. */
  free(bytes: number): Promise<void>;
}

export interface ShrinkOptions {
  /** The ids of the files that nothing else needs, which are the only ones to replace. */
  own: ReadonlySet<string>;
  signal: AbortSignal;
}

export interface CompressOptions {
  /** Files that a running or warm VM builds on are left as they are, since its next save reads them. */
  isInUse(blobId: string): Promise<boolean>;
  signal: AbortSignal;
}

/** A state on its way to another daemon: a record that can be stored as JSON, and the files that go with it. */
export interface Departure {
  record: object;
  files: { length: number; open(): AsyncIterable<Uint8Array> }[];
}

/** A state whose record has come from another daemon. */
export interface Arrival {
  /** About what its files will take. */
  bytes: number;
  disks: number;
  /** `next` gives the content of each file in turn, which must have that length. */
  receive(pins: StatePins, next: (length: number) => Promise<AsyncIterable<Uint8Array>>): Promise<SavedState>;
}

export interface Engine {
  readonly host: Host;
  readonly states: States;
  readonly cache: Cache;

  /** Resolves once the guest has answered, with its clock and any identity set. On failure no VM is left. */
  start(state: Runnable, options: StartOptions): Promise<Vm>;
  /** The files under a fresh kernel, which mounts them when it starts. The first of each size takes seconds. */
  withFreshKernel(pins: StatePins, files: SavedState, hardware: Hardware): Promise<Runnable>;
  /** An image, booted and ready. The first of each size takes seconds. */
  templateOf(pins: StatePins, image: TemplateSource, hardware: Hardware): Promise<Runnable>;
  dropTemplates(tx: Tx, imageId: string): Promise<void>;
  /** The same state, in the form in which that many VMs share most of it. Throws if the disk has no room for that. */
  shareAmong(pins: StatePins, state: Runnable, count: number): Promise<Runnable>;
  /** Says that more new machines may be made from this state, which must be pinned. */
  expectCopies(state: Runnable, warmUp?: WarmUp): void;

  /** A state that carries on as this one would, in as few bytes as can be had. The caller stores it. */
  shrink(pins: StatePins, state: SavedState, options: ShrinkOptions): Promise<SavedState>;
  /** Compresses the state's memory for it and for every other state that shares those files. */
  compress(pins: StatePins, state: SavedState, options: CompressOptions): Promise<void>;

  /** Stores a disk that was made in the home, by `take`, or elsewhere, by `copy`. */
  importDisk(pins: StatePins, path: string, how: "take" | "copy", defaults?: GuestDefaults): Promise<SavedState>;
  /** For a state that stays pinned until its files have been read. Throws as `verify` does. */
  depart(state: SavedState): Promise<Departure>;
  /** Throws unless the record is that of a machine of this size, and any memory that is to be kept can run here. */
  expectArrival(record: unknown, size: Size, keep: "all" | "files"): Arrival;
  /** Throws `state_damaged` unless every file of the state is as it was saved. */
  verify(state: SavedState): Promise<void>;

  /** The files of a VM that has ended: those of `from`, which it last ran from, and all that it wrote since. */
  rescueFiles(pins: StatePins, vmId: string, from: SavedState): Promise<SavedState>;
  /** Deletes what is left of a VM that has ended. */
  remove(vmId: string): Promise<void>;
  findLeftovers(): Leftovers;
  /** Leaves a trace that the VMs are still running, for `Leftovers.lastSeenAt`. */
  markAlive(): Promise<void>;
  close(): Promise<void>;
}

/** What a waiting copy of an image runs before it is anyone's sandbox, since a new VM is slow at all that it does for the first time. */
export interface WarmUp {
  command: CommandLine;
  /** Needed if any of what runs is an account's. It is told for how long that ran. */
  bill?(ms: number): void;
}

export interface TemplateSource {
  id: string;
  files: SavedState;
  /** It comes with Torpor, so no account chose what is in it. */
  builtIn: boolean;
}
