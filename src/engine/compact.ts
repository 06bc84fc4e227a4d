/** Rewrites states in the background, so that loading one costs the same after any number of saves. */

import type { Logger } from "pino";
import { allDone } from "../async/all-done.ts";
import { unlessAborted } from "../async/deadline.ts";
import { type Blob, totalBytes } from "../blobs/blobs.ts";
import { hasCode } from "../schema/errors.ts";
import type { CompressOptions } from "./engine.ts";
import { verifyState } from "./load.ts";
import { NO_PAGES } from "./memory/delta-file.ts";
import { deltasToPack, deltasToUnpack, filesToMerge, MERGE_FROM_FILES, worthFolding } from "./plan.ts";
import { mergeLayers } from "./qemu/qemu-img.ts";
import { finishDelta, rewriteDeltas, writeMemoryFile } from "./save.ts";
import {
  type Delta,
  type Disk,
  deltasOf,
  filesOnly,
  isRunnable,
  type Runnable,
  type SavedState,
  type StatePins,
  unpackedBytes,
  withOwnBase,
} from "./state.ts";
import type { Storage } from "./storage.ts";

/** Past this, a save waits for the merging that it has outrun. */
const MAX_LAYERS = 32;

/** Gives the state, and every other with its delta, a memory file that has the deltas' pages in it. */
export async function fold(
  storage: Storage,
  pins: StatePins,
  state: Runnable,
  { copying = false } = {},
): Promise<Runnable> {
  const old = state.memory;
  using _room = storage.disk.reserve(unpackedBytes([old.base, ...deltasOf(old)]));
  await verifyState(storage, { ...state, disks: [] });
  const deltas = deltasOf(old).map((delta) => storage.blobs.path(delta));
  const { devices, hasPages } = await storage.quick.run("readDevices", deltas);
  if (!hasPages) return state;
  const [base, delta] = await allDone([
    writeMemoryFile(storage, pins, old.machine.memoryMiB, { base: old.base, overlay: { deltas } }),
    finishDelta(storage, pins.newBlob(), NO_PAGES, devices),
  ]);
  const memory = withOwnBase(old, base, delta);
  // Later states name this delta too, among their earlier ones.
  const edit = (saved: SavedState): SavedState =>
    saved.memory?.delta.id === old.delta.id ? { ...saved, memory } : saved;
  await storage.states.rewrite(old.delta.id, [base, delta], edit, copying);
  return { ...state, memory };
}

/** Gives every state that has this delta the same one, packed or unpacked. */
async function repack(storage: Storage, pins: StatePins, old: Delta, how: { packed: boolean }): Promise<void> {
  using _room = storage.disk.reserve(unpackedBytes([old]));
  await storage.blobs.verify(old);
  const added = await rewriteDeltas(storage, pins, [old], how);
  const swap = (delta: Delta): Delta => (delta.id === old.id && !delta.shared ? added : delta);
  const edit = ({ memory, ...rest }: SavedState): SavedState => ({
    ...rest,
    memory: memory && { ...memory, earlier: memory.earlier?.map(swap), delta: swap(memory.delta) },
  });
  await storage.states.rewrite(old.id, [added], edit, true);
}

export async function compress(
  storage: Storage,
  pins: StatePins,
  { memory }: SavedState,
  { isInUse, signal }: CompressOptions,
): Promise<void> {
  for (const delta of memory ? deltasToPack(memory) : [])
    if (!(await isInUse(delta.id))) await unlessAborted(signal, repack(storage, pins, delta, { packed: true }));
}

/** One layer that stands for a run of them. */
export async function mergedLayer(
  storage: Storage,
  pins: StatePins,
  sizeGiB: number,
  run: Blob[],
  signal?: AbortSignal,
): Promise<Blob> {
  using _room = storage.disk.reserve(totalBytes(run));
  await verifyState(storage, filesOnly([{ sizeGiB, layers: run }]));
  const id = pins.newBlob();
  await mergeLayers({
    home: storage.home,
    layers: run.map((layer) => storage.blobs.path(layer)),
    blank: await storage.blank(sizeGiB),
    output: storage.blobs.path(id),
    scratch: storage.blobs.path(pins.newBlob()),
    signal,
  });
  return await storage.blobs.seal(id);
}

/** A run of layers, and the one that stands for them. */
interface Merge {
  sizeGiB: number;
  run: Blob[];
  merged: Blob;
}

/** The disk itself, unless it has the whole run. */
function withMerge(disk: Disk, { sizeGiB, run, merged }: Merge): Disk {
  const at = disk.layers.findIndex((layer) => layer.id === run[0]?.id);
  const whole =
    at >= 0 && run.every((layer, i) => disk.layers[at + i]?.id === layer.id && !disk.layers[at + i]?.shared);
  return whole && disk.sizeGiB === sizeGiB ? { ...disk, layers: disk.layers.toSpliced(at, run.length, merged) } : disk;
}

function putInPlace(storage: Storage, merge: Merge): Promise<void> {
  const edit = (saved: SavedState): SavedState => ({
    ...saved,
    disks: saved.disks.map((disk) => withMerge(disk, merge)),
  });
  return storage.states.rewrite(merge.run.at(-1)?.id ?? "", [merge.merged], edit, true);
}

function needsWork({ memory, disks }: SavedState): boolean {
  const hasSlowMemory = memory !== null && (worthFolding(memory) || deltasToUnpack(memory).length > 0);
  return hasSlowMemory || disks.some(({ layers }) => filesToMerge(layers).length > 0);
}

/** Works on a few states at a time. A failure or a lack of room leaves the state as it was, to be tried after its next save. */
export class Compactor {
  readonly #storage: Storage;
  readonly #log: Logger;
  /** By top layer. A volume and its writer name the same ones, and one merge serves both. */
  readonly #merging = new Map<string, Promise<void>>();
  readonly #waiting = new Set<string>();
  readonly #working = new Map<string, Promise<void>>();
  #closed = false;

  constructor(storage: Storage, log: Logger) {
    this.#storage = storage;
    this.#log = log;
    storage.states.on("stored", ({ holder, grows }, state) => {
      if (!grows || !needsWork(state)) return;
      this.#waiting.add(holder);
      this.#next();
    });
  }

  /** Reads a holder's state. One that is being saved faster than it is merged waits for the merging to catch up. */
  async readOnceMerged(pins: StatePins, holder: string): Promise<SavedState | undefined> {
    const state = await pins.read(holder);
    if (!state?.disks.some(({ layers }) => layers.length > MAX_LAYERS)) return state;
    while (this.#waiting.has(holder) || this.#working.has(holder)) await Promise.race(this.#working.values());
    return pins.read(holder);
  }

  async close(): Promise<void> {
    this.#closed = true;
    this.#waiting.clear();
    await Promise.all(this.#working.values());
  }

  #next(): void {
    const holder = [...this.#waiting].find((waiting) => !this.#working.has(waiting));
    if (!holder || this.#working.size >= 2) return;
    this.#waiting.delete(holder);
    const work = this.#compact(holder)
      .catch((err: unknown) => {
        if (!hasCode(err, "limit_exceeded")) this.#log.warn({ err, holder }, "compaction failed");
      })
      .finally(() => {
        this.#working.delete(holder);
        this.#next();
      });
    this.#working.set(holder, work);
  }

  async #compact(holder: string): Promise<void> {
    using pins = this.#storage.states.pin();
    let state = await pins.read(holder);
    // Read again after each, since another holder's merge may have served this one meanwhile.
    for (let i = 0, disk = state?.disks[0]; disk; disk = state?.disks[++i]) {
      await this.#mergeWhatFits(pins, disk);
      state = await pins.read(holder);
      // The merged layer may be the fourth of its size.
      const left = state?.disks[i]?.layers.length ?? disk.layers.length;
      if (left < disk.layers.length && !this.#closed) this.#waiting.add(holder);
    }
    if (!state || !isRunnable(state)) return;
    // Snapshots that keep the deltas would each get a memory file besides.
    const isAlone = await this.#storage.states.hasOneOwner(state.memory.delta);
    if (isAlone && worthFolding(state.memory)) await fold(this.#storage, pins, state, { copying: true });
    else for (const delta of deltasToUnpack(state.memory)) await repack(this.#storage, pins, delta, { packed: false });
  }

  async #merge(pins: StatePins, { sizeGiB }: Disk, run: Blob[]): Promise<void> {
    await putInPlace(this.#storage, { sizeGiB, run, merged: await mergedLayer(this.#storage, pins, sizeGiB, run) });
  }

  async #mergeWhatFits(pins: StatePins, disk: Disk): Promise<void> {
    const top = disk.layers.at(-1)?.id ?? "";
    if (this.#merging.has(top)) return this.#merging.get(top);
    for (let run = filesToMerge(disk.layers); run.length >= MERGE_FROM_FILES; run = run.slice(1)) {
      if (this.#storage.disk.shortage(totalBytes(run))) continue;
      const merging = this.#merge(pins, disk, run).finally(() => this.#merging.delete(top));
      this.#merging.set(top, merging);
      return await merging;
    }
  }
}
