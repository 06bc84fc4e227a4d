/** Has a frozen guest let go of what it need not store. Each call may fail, which only leaves more to store. */
import { setTimeout as sleep } from "node:timers/promises";
import { type Batch, ints, longs } from "./batch.ts";
import type { Guest } from "./guest.ts";
import { O } from "./linux.ts";
import { FD, OPTIONAL } from "./system.ts";

const FITRIM = 0xc0185879;
const EXT4_IOC_CHECKPOINT = 0x4004662b;
const DISCARD_JOURNAL = 1;
/** The kernel frees its records of files only after a grace period. */
const GRACE_MS = 100;

/** The agent stays quiet, so a session that was open at the last save misses nothing. */
function runQuietly(guest: Guest, what: string, compose: (batch: Batch) => void): Promise<void> {
  return guest.run(what, compose, { urgent: true, thenQuiet: "sleep" });
}

/** A part of a disk, in bytes. */
export interface Stretch {
  from: number;
  to: number;
}

/**
 * Discards the free runs of at least `leastBytes` in these stretches of a disk, and its journal, which holds only what
 * has been written elsewhere too.
 */
export async function trimDisk(guest: Guest, disk: number, stretches: Stretch[], leastBytes: number): Promise<void> {
  const control = (request: number, argument: Buffer): Promise<void> =>
    runQuietly(
      guest,
      "trim a disk",
      (batch) => void batch.call("ioctl", [FD.firstDisk + disk, request, argument], OPTIONAL),
    );
  for (const { from, to } of stretches) await control(FITRIM, longs(from, to - from, leastBytes));
  await control(EXT4_IOC_CHECKPOINT, ints(DISCARD_JOURNAL));
}

/** Frees the pages that can be read from a disk again. Only the cgroup's reclaim reaches those that a process maps. */
export async function dropFileCache(guest: Guest): Promise<void> {
  const drop = (batch: Batch): void =>
    void batch.write(batch.open("/proc/sys/vm/drop_caches", O.WRONLY, OPTIONAL), "3", OPTIONAL);
  await runQuietly(guest, "drop the file cache", (batch) => {
    drop(batch);
    const reclaim = batch.call("openat", [FD.cgroup, "memory.reclaim", O.WRONLY], { fd: "batch", ...OPTIONAL });
    batch.write(reclaim, `${guest.memoryMiB}M`, OPTIONAL);
    drop(batch);
  });
  await sleep(GRACE_MS);
}
