/**
 * Rewrites a sleeper's state so that it stores its live files, and its processes' memory compressed. Only the guest
 * knows which blocks are free and which pages it can read again, so a throwaway copy of it is asked, with its processes
 * still frozen. Files that others need too are built on and never copied, so a fork does not grow.
 */
import type { Logger } from "pino";
import { unlessAborted } from "../async/deadline.ts";
import { type Blob, totalBytes } from "../blobs/blobs.ts";
import { mountVolume } from "../guest/boot.ts";
import { Guest } from "../guest/guest.ts";
import { freeze } from "../guest/system.ts";
import { dropFileCache, trimDisk } from "../guest/unneeded.ts";
import { hasCode, TorporError } from "../schema/errors.ts";
import { GIB, MIB } from "../schema/units.ts";
import type { Running } from "./capture.ts";
import { mergedLayer } from "./compact.ts";
import { DEFAULT_SIZE, type ShrinkOptions } from "./engine.ts";
import { load, verifyState } from "./load.ts";
import { worthAskingToDrop, worthAskingToTrim, worthRewriting } from "./plan.ts";
import { lowerWeight } from "./qemu/cgroup.ts";
import type { Qemu } from "./qemu/qemu.ts";
import { CLUSTER_BYTES, liveBytes, writtenStretches } from "./qemu/qemu-img.ts";
import type { Spares } from "./qemu/spares.ts";
import { finishDelta, mappedMemory, rewriteDeltas, saveDisks, writeMemoryFile } from "./save.ts";
import { answerOf, connect } from "./start.ts";
import {
  blobsOf,
  canRun,
  type Disk,
  deltasOf,
  filesOnly,
  type Host,
  isRunnable,
  isSynced,
  type Memory,
  type MemoryFile,
  type Runnable,
  type SavedState,
  type StatePins,
  startsAfresh,
  unpackedBytes,
} from "./state.ts";
import type { Storage } from "./storage.ts";
import type { Templates } from "./templates.ts";

/** A guest that takes longer, or writes more, is stored without its help. */
const ANSWER_MS = 120_000;
const MOST_WRITTEN_BYTES = 64 * MIB;
const WATCH_MS = 100;

export interface ShrinkParts {
  storage: Storage;
  spares: Spares;
  templates: Templates;
  host: Host;
  log: Logger;
}

interface Job extends ShrinkParts, ShrinkOptions {
  pins: StatePins;
  /** The files that the state had at the start, and that others need too. */
  othersNeed: ReadonlySet<string>;
}

/** A chain as the files that must stay, and those after them. */
function split({ othersNeed }: Job, chain: readonly Blob[]): [kept: Blob[], own: Blob[]] {
  const firstOwn = chain.findLastIndex(({ id }) => othersNeed.has(id)) + 1;
  return [chain.slice(0, firstOwn), chain.slice(firstOwn)];
}

function ownBytesOf(job: Job, state: SavedState): number {
  return totalBytes(blobsOf(state).filter(({ id }) => !job.othersNeed.has(id)));
}

/** A memory file of the sandbox's own gives way to its template's, or if that has gone, to one of zeros. */
async function baseFor(job: Job, { base, template, machine }: Memory): Promise<MemoryFile> {
  const { storage, pins } = job;
  if (job.othersNeed.has(base.id)) return base;
  const isThere = template && (await storage.states.findBlob(template.id, pins));
  const isWhole =
    isThere &&
    (await storage.blobs.verify(template).then(
      () => true,
      () => false,
    ));
  return isWhole ? template : writeMemoryFile(storage, pins, machine.memoryMiB);
}

/** Saves the memory of a stopped copy as one packed delta. */
async function savePacked(job: Job, qemu: Qemu, from: Memory): Promise<Memory> {
  const { storage, pins } = job;
  const { machine, kernelNoteAt } = from;
  const base = await baseFor(job, from);
  const earlier = base === from.base ? split(job, deltasOf(from))[0].filter(({ shared }) => !shared) : [];
  const id = pins.newBlob();
  const devices = await qemu.saveDevices();
  const pages = await storage.idle.run("captureOver", {
    memory: mappedMemory(qemu, machine.memoryMiB),
    hostPageBytes: storage.hostPageBytes,
    kernel: kernelNoteAt ? { arch: machine.arch, noteAt: kernelNoteAt } : undefined,
    mapped: storage.blobs.path(from.base),
    base: storage.blobs.path(base),
    deltas: earlier.map((delta) => storage.blobs.path(delta)),
    output: storage.blobs.path(id),
  });
  return { ...from, base, earlier, delta: await finishDelta(storage, id, pages, devices) };
}

/** Runs `work` on a throwaway copy that is stopped at first, and that gives way to all else on the node. */
async function withCopy<T>(job: Job, state: Runnable, work: (qemu: Qemu) => Promise<T>): Promise<T> {
  const qemu = await load(job.storage, job.spares, state, { stopped: true });
  const watch = setInterval(() => qemu.directory.writtenBytes() > MOST_WRITTEN_BYTES && qemu.process.kill(), WATCH_MS);
  try {
    qemu.process.setKilledFirst(true);
    qemu.process.lowerPriority();
    await lowerWeight(qemu.directory.id);
    const result = await work(qemu);
    await qemu.ping();
    return result;
  } catch (cause) {
    if (qemu.process.alive || qemu.directory.writtenBytes() > MOST_WRITTEN_BYTES) throw cause;
    throw new TorporError("limit_exceeded", "The copy was killed, as it is first when memory runs out.", { cause });
  } finally {
    clearInterval(watch);
    await qemu.destroy();
  }
}

/** Lets a copy run for as long as `ask` takes, and gives its disks as they then are. It is left stopped. */
async function disksAfter(
  job: Job,
  { qemu, guest }: Running,
  state: Runnable,
  ask: () => Promise<void>,
): Promise<Disk[]> {
  await qemu.continue();
  const synced = ask().then(() => freeze(guest, state.disks.length, state.memory.machine.accel));
  if (!(await unlessAborted(job.signal, answerOf(qemu, synced, ANSWER_MS)))) throw new Error("it could not sync");
  await qemu.stop();
  return saveDisks(job.storage, job.pins, qemu.directory, state.disks, "take");
}

function worthTrimming(job: Job, { layers }: Disk): boolean {
  return worthAskingToTrim(split(job, layers)[1]);
}

/** A discard is stored too, so only the parts of the disk that its own layers have written to are trimmed. */
async function trim(job: Job, guest: Guest, index: number, { layers, sizeGiB }: Disk): Promise<void> {
  const paths = split(job, layers)[1].map((layer) => job.storage.blobs.path(layer));
  await trimDisk(guest, index, await writtenStretches(job.storage.home, paths, sizeGiB * GIB), CLUSTER_BYTES);
}

/** The state after its guest has trimmed its disks, and dropped its file cache. */
function askOwnGuest(job: Job, state: Runnable): Promise<Runnable> {
  return withCopy(job, state, async (qemu) => {
    // This starts no new session, so one that is waiting for the sandbox can still continue on the result.
    const guest = new Guest(state.memory.machine, state.defaults);
    guest.channel.attach(await qemu.connectChannel());
    const disks = await disksAfter(job, { qemu, guest }, state, async () => {
      for (const [i, disk] of state.disks.entries()) if (worthTrimming(job, disk)) await trim(job, guest, i, disk);
      await dropFileCache(guest);
    });
    const memory = await unlessAborted(job.signal, savePacked(job, qemu, state.memory));
    // Any reply that was meant for the waiting session has ended this one.
    guest.channel.ended.throwIfAborted();
    return { ...state, memory, disks };
  });
}

/** A disk that was saved with no memory, after a fresh kernel has trimmed it. None of its programs runs. */
async function askFreshKernel(job: Job, disk: Disk): Promise<Disk[]> {
  const hardware = { ...DEFAULT_SIZE, diskGiB: disk.sizeGiB };
  const state = await job.templates.withFreshKernel(job.pins, filesOnly([disk]), hardware);
  return withCopy(job, state, async (qemu) => {
    const running = await connect(qemu, state);
    return disksAfter(job, running, state, async () => {
      await mountVolume(running.guest, 0, { path: "/disk", readOnly: false }, disk.sizeGiB);
      await trim(job, running.guest, 0, disk);
    });
  });
}

async function withoutDeadBlocks(job: Job, disk: Disk): Promise<Disk> {
  const { storage, pins, signal } = job;
  const [kept, own] = split(job, disk.layers);
  const paths = own.map((layer) => storage.blobs.path(layer));
  if (own.length === 0 || !worthRewriting(own, await liveBytes(storage.home, paths))) return disk;
  return { ...disk, layers: [...kept, await mergedLayer(storage, pins, disk.sizeGiB, own, signal)] };
}

async function withMergedDisks<T extends SavedState>(job: Job, state: T): Promise<T> {
  const disks: Disk[] = [];
  for (const disk of state.disks) disks.push(await withoutDeadBlocks(job, disk));
  return { ...state, disks };
}

/** Undefined if the guest has too little to give back, or cannot help. */
async function shrinkWithGuest(job: Job, state: SavedState): Promise<SavedState | undefined> {
  const hasDiskToTrim = state.disks.some((disk) => worthTrimming(job, disk));
  if (isRunnable(state)) {
    if (!isSynced(state) || startsAfresh(state) || !canRun(job.host, state)) return undefined;
    if (!hasDiskToTrim && !worthAskingToDrop(ownMemory(job, state.memory))) return undefined;
    return withMergedDisks(job, await askOwnGuest(job, state));
  }
  const disks: Disk[] = [];
  for (const disk of state.disks) disks.push(...(worthTrimming(job, disk) ? await askFreshKernel(job, disk) : [disk]));
  return hasDiskToTrim ? withMergedDisks(job, { ...state, disks }) : undefined;
}

function ownMemory(job: Job, memory: Memory): Blob[] {
  return split(job, [memory.base, ...deltasOf(memory)])[1];
}

async function shrinkFiles(job: Job, state: SavedState): Promise<SavedState> {
  const merged = await withMergedDisks(job, state);
  const [earlier, own] = split(job, state.memory ? deltasOf(state.memory) : []);
  if (!state.memory || own.length === 0) return merged;
  const delta = await unlessAborted(job.signal, rewriteDeltas(job.storage, job.pins, own, { packed: true }));
  return { ...merged, memory: { ...state.memory, earlier, delta } };
}

export async function shrink(
  parts: ShrinkParts,
  pins: StatePins,
  state: SavedState,
  options: ShrinkOptions,
): Promise<SavedState> {
  const othersNeed = new Set(blobsOf(state).flatMap(({ id }) => (options.own.has(id) ? [] : id)));
  if (state.memory?.template) othersNeed.add(state.memory.template.id);
  const job = { ...parts, ...options, pins, othersNeed };
  using _room = parts.storage.disk.reserve(unpackedBytes(state.memory ? ownMemory(job, state.memory) : []));
  await verifyState(parts.storage, state);
  const asked = await shrinkWithGuest(job, state).catch((err: unknown) => {
    options.signal.throwIfAborted();
    // A node that lacks room now may have it later.
    if (hasCode(err, "limit_exceeded")) throw err;
    parts.storage.disk.require();
    parts.log.info({ err }, "a sleeper's guest did not help to shrink it, so it is only compressed");
  });
  const isSmaller = (other: SavedState): boolean => ownBytesOf(job, other) < ownBytesOf(job, state);
  if (asked && isSmaller(asked)) return asked;
  const packed = await shrinkFiles(job, state);
  return isSmaller(packed) ? packed : state;
}
