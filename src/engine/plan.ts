/** When saved files are rewritten, decided from their sizes alone, so that loading a state costs the same after any number of saves. */
import { type Blob, totalBytes } from "../blobs/blobs.ts";
import { MIB } from "../schema/units.ts";
import { type Delta, deltasOf, type Memory, unpackedBytes } from "./state.ts";

export const MERGE_FROM_FILES = 4;
/** Deltas are applied page by page, and a memory file is only mapped. But it repeats the pages of the one it builds on. */
const FOLD_FROM_BYTES = 64 * MIB;
const LARGEST_DELTA_BYTES = 96 * MIB;
/** A guest that has stored less has too little to give back. Its file cache is what makes its first command quick. */
const ASK_FROM_BYTES = { memory: 16 * MIB, disk: 4 * MIB };
/** The share of a sleeper's layers that may be dead before all of them are written again. */
const MOST_DEAD = 1 / 32;

/**
 * The newest files of a chain that are worth merging, or none. A file joins only if it is not much larger than one that
 * follows it, so sizes fall geometrically, a chain stays short, and no byte is copied more than a few times. Their sum
 * would not do, since small files are mostly the same busy pages or blocks.
 */
export function filesToMerge(chain: readonly Delta[]): Blob[] {
  const chosen: Blob[] = [];
  let bytes = 0;
  for (const file of chain.toReversed()) {
    if (file.shared || (chosen.length > 0 && unpackedBytes([file]) > 1.5 * bytes + MIB / 4)) break;
    chosen.unshift(file);
    bytes = Math.max(bytes, unpackedBytes([file]));
  }
  return chosen.length >= MERGE_FROM_FILES ? chosen : [];
}

/** The deltas that the next one builds on. It takes the place of the others, and of a template's, which has no pages. */
export function deltasToKeep(memory: Memory): Delta[] {
  const own = deltasOf(memory).filter(({ shared }) => !shared);
  return own.slice(0, own.length - filesToMerge(own).length);
}

/** Past this many changed bytes a save writes a memory file at once, unless that would copy far more than changed. */
export function largestDelta({ base }: Memory): number {
  return Math.max(LARGEST_DELTA_BYTES, base.bytes / 2);
}

/** Whether to fold the deltas into a new memory file, given how many VMs are about to load them. */
export function worthFolding(memory: Memory, loads = 0): boolean {
  const bytes = unpackedBytes(deltasOf(memory));
  // One that ends in a packed delta has been asleep for long, and is kept small until it is saved again.
  const isTooLarge = bytes >= FOLD_FROM_BYTES && !memory.delta.unpackedBytes;
  return isTooLarge || (loads > 0 && loads * bytes >= memory.base.bytes);
}

/** A smaller delta has little but its devices. */
export function deltasToPack(memory: Memory): Delta[] {
  return deltasOf(memory).filter(({ shared, unpackedBytes, bytes }) => !shared && !unpackedBytes && bytes > MIB / 2);
}

/** The packed deltas that a save has just built on, and that each later one would have to unpack again. */
export function deltasToUnpack({ earlier = [], delta }: Memory): Delta[] {
  return delta.unpackedBytes ? [] : earlier.filter(({ unpackedBytes }) => unpackedBytes);
}

export function worthAskingToDrop(ownMemory: readonly Delta[]): boolean {
  return unpackedBytes(ownMemory) >= ASK_FROM_BYTES.memory;
}

export function worthAskingToTrim(ownLayers: readonly Blob[]): boolean {
  return totalBytes(ownLayers) >= ASK_FROM_BYTES.disk;
}

export function worthRewriting(layers: readonly Blob[], liveBytes: number): boolean {
  return liveBytes < (1 - MOST_DEAD) * totalBytes(layers);
}
