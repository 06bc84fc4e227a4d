/** Turns a stopped VM into a saved state. */

import { randomUUID } from "node:crypto";
import { appendFileSync, constants, linkSync } from "node:fs";
import { copyFile, open, truncate, writeFile } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";
import { crc32 } from "node:zlib";
import { allDone } from "../async/all-done.ts";
import { type Blob, isSealed } from "../blobs/blobs.ts";
import { MIB } from "../schema/units.ts";
import { type DeltaPages, deltaTail, NO_PAGES } from "./memory/delta-file.ts";
import { type Overlay, tableBytes } from "./memory/memory-file.ts";
import { type MappedMemory, PAGE, pageCount } from "./memory/pages.ts";
import { deltasToKeep, largestDelta } from "./plan.ts";
import type { VmDirectory } from "./qemu/directory.ts";
import type { Qemu } from "./qemu/qemu.ts";
import {
  type Delta,
  type Disk,
  deltasOf,
  type Memory,
  type MemoryFile,
  type StatePins,
  unpackedBytes,
  withOwnBase,
} from "./state.ts";
import type { Storage } from "./storage.ts";

export function mappedMemory(qemu: Qemu, memoryMiB: number): MappedMemory {
  return { pid: qemu.process.pid, address: qemu.memoryAddress, bytes: memoryMiB * MIB };
}

/** A memory file of zeros, or of `from.base` with other pages on top. */
export async function writeMemoryFile(
  storage: Storage,
  pins: StatePins,
  memoryMiB: number,
  from?: { base: Blob; overlay: Overlay },
): Promise<MemoryFile> {
  const id = pins.newBlob();
  const path = storage.blobs.path(id);
  const bytes = memoryMiB * MIB;
  await writeFile(path, "", { flag: "wx" });
  await truncate(path, bytes + tableBytes(bytes));
  if (from) {
    const parts = storage.bulk.size;
    const base = storage.blobs.path(from.base);
    const writing = Array.from({ length: parts }, (_, part) =>
      storage.bulk.run("writeMemory", base, from.overlay, bytes, path, { part, parts }),
    );
    await allDone([allDone(writing), syncWhile(path, Promise.allSettled(writing))]);
  }
  const summary = await storage.quick.run("summarizeMemory", path, bytes);
  return { ...(await storage.blobs.seal(id, summary)), memoryBytes: bytes };
}

/** Lets the disk work while the file is still being written. */
async function syncWhile(path: string, writing: Promise<unknown>): Promise<void> {
  await using file = await open(path);
  const done = writing.then(() => true);
  while (!(await Promise.race([done, sleep(10)]))) await file.datasync();
}

export async function finishDelta(
  storage: Storage,
  id: string,
  pages: DeltaPages,
  devices: Uint8Array,
): Promise<Delta> {
  const tail = deltaTail(pages, devices);
  appendFileSync(storage.blobs.path(id), tail);
  const delta = await storage.blobs.seal(id, { crc: crc32(tail, pages.crc), dataBytes: pages.size + tail.length });
  return pages.packed ? { ...delta, unpackedBytes: pageCount(pages.runs) * PAGE + devices.length } : delta;
}

/** One delta that stands for these, which must have been verified. */
export async function rewriteDeltas(
  storage: Storage,
  pins: StatePins,
  deltas: readonly Delta[],
  { packed }: { packed: boolean },
): Promise<Delta> {
  const id = pins.newBlob();
  const paths = deltas.map((delta) => storage.blobs.path(delta));
  const { pages, devices } = await storage[packed ? "idle" : "bulk"].run(
    "copyDeltas",
    paths,
    storage.blobs.path(id),
    packed,
  );
  return finishDelta(storage, id, pages, devices);
}

/**
 * `from` is what the VM last ran from. Every page of its deltas was written by the VM or into it, so it is among the
 * changed ones. That still holds if the deltas have since been folded into a base that the VM does not map.
 */
export async function saveMemory(
  storage: Storage,
  pins: StatePins,
  qemu: Qemu,
  from: Memory,
  { whole, mayShrink }: { whole: boolean; mayShrink: boolean },
): Promise<Memory> {
  const { machine, kernelNoteAt, clean } = from;
  const saveId = randomUUID();
  const id = pins.newBlob();
  const memory = mappedMemory(qemu, machine.memoryMiB);
  // The VM has every page of its deltas, so it need not build on any that may be damaged.
  const kept = deltasOf(from).every((delta) => isSealed(storage.blobs.path(delta))) ? deltasToKeep(from) : [];
  const newest = kept.at(-1);
  const keptAnyway = newest !== undefined && !(await storage.states.hasOneOwner(newest));
  const [devices, pages] = await allDone([
    qemu.saveDevices(),
    storage.quick.run("capture", {
      memory,
      hostPageBytes: storage.hostPageBytes,
      readsMayCopy: machine.accel === "kvm",
      // A guest whose agent is silent may be running another kernel.
      kernel: clean && kernelNoteAt ? { arch: machine.arch, noteAt: kernelNoteAt } : undefined,
      base: storage.blobs.path(from.base),
      earlier: { deltas: kept.map((delta) => storage.blobs.path(delta)), bytes: unpackedBytes(kept), keptAnyway },
      output: storage.blobs.path(id),
      maxBytes: whole ? 0 : largestDelta(from),
      mayShrink,
    }),
  ]);
  if ("runs" in pages) {
    const delta = await finishDelta(storage, id, pages, devices);
    return { ...from, saveId, earlier: pages.buildsOnEarlier ? kept : [], delta };
  }
  const [base, delta] = await allDone([
    writeMemoryFile(storage, pins, machine.memoryMiB, { base: from.base, overlay: { memory, ...pages } }),
    finishDelta(storage, id, NO_PAGES, devices),
  ]);
  return { ...withOwnBase(from, base, delta), saveId };
}

/** Adds what the VM wrote to `disks`. */
export function saveDisks(
  storage: Storage,
  pins: StatePins,
  directory: VmDirectory,
  disks: readonly Disk[],
  how: "take" | "copy",
): Promise<Disk[]> {
  return allDone(
    disks.map(async (disk, i) => {
      const top = directory.topLayer(i);
      if (!directory.hasWritten(i)) return disk;
      return { ...disk, layers: [...disk.layers, await importLayer(storage, pins, top, how)] };
    }),
  );
}

/** Puts a qcow2 file into the store. `take` costs nothing, but is only for a file in the home that is not written again. */
export async function importLayer(
  storage: Storage,
  pins: StatePins,
  path: string,
  how: "take" | "copy",
): Promise<Blob> {
  const id = pins.newBlob();
  if (how === "take") linkSync(path, storage.blobs.path(id));
  else await copyFile(path, storage.blobs.path(id), constants.COPYFILE_FICLONE);
  return storage.blobs.seal(id);
}
