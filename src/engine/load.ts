/** Turns a saved state into a QEMU that holds it. */

import { allDone } from "../async/all-done.ts";
import { MIB } from "../schema/units.ts";
import type { DiskStack, Qemu, QemuSpec } from "./qemu/qemu.ts";
import type { Spares } from "./qemu/spares.ts";
import { stopUnusedTimer } from "./qemu/timers.ts";
import { withTablesOf } from "./qemu/top-layer.ts";
import { mappedMemory } from "./save.ts";
import { blobsOf, deltasOf, type Memory, type Runnable, type SavedState, unpackedBytes } from "./state.ts";
import type { Storage } from "./storage.ts";

/** How many of the first disk's lowest layers come from its image. */
function imageDepth({ disks }: SavedState): number {
  const layers = disks[0]?.layers ?? [];
  const firstOwn = layers.findIndex(({ shared }) => !shared);
  return firstOwn < 0 ? layers.length : firstOwn;
}

export function specOf({ blobs }: Storage, state: Runnable): QemuSpec {
  const { machine, base } = state.memory;
  const image = state.disks[0]?.layers.slice(0, imageDepth(state)) ?? [];
  return { machine, memoryFile: blobs.path(base), imageLayers: image.map((layer) => blobs.path(layer)) };
}

export async function verifyState({ blobs }: Storage, state: SavedState): Promise<void> {
  await allDone(blobsOf(state).map((blob) => blobs.verify(blob)));
}

/** Gives a stopped QEMU the state's disks, each under a new and empty top layer. */
export async function attachDisks(storage: Storage, qemu: Qemu, state: SavedState): Promise<void> {
  const stacks = state.disks.map(async ({ layers, sizeGiB }, disk): Promise<DiskStack> => {
    const depth = disk === 0 ? imageDepth(state) : 0;
    const above = layers.slice(depth).map((layer) => storage.blobs.path(layer));
    const [blank, last] = [await storage.blank(sizeGiB), above.at(-1)];
    return { onImage: depth > 0, layers: above, blank: last ? withTablesOf(blank, last) : blank };
  });
  await qemu.attachDisks(await Promise.all(stacks));
}

/** Gives the device state. Unpacking takes longer than copying, so several workers share packed deltas. */
async function applyDelta(storage: Storage, qemu: Qemu, memory: Memory): Promise<Uint8Array> {
  const deltas = deltasOf(memory);
  const pool = unpackedBytes(deltas) > 32 * MIB ? storage.bulk : storage.quick;
  const packedBytes = unpackedBytes(deltas.filter((delta) => delta.unpackedBytes));
  const parts = Math.min(pool.size, Math.max(1, Math.ceil(packedBytes / (4 * MIB))));
  const [paths, target] = [
    deltas.map((delta) => storage.blobs.path(delta)),
    mappedMemory(qemu, memory.machine.memoryMiB),
  ];
  const applying = Array.from({ length: parts }, (_, part) => pool.run("applyDelta", paths, target, { part, parts }));
  const [devices = new Uint8Array()] = await allDone(applying).catch((error: unknown) => qemu.explain(error));
  return devices;
}

interface LoadOptions {
  stopped?: boolean;
  /** Called once its memory is in place. */
  beforeRunning?: (qemu: Qemu) => Promise<void>;
}

/** The guest's processes stay frozen if the state is clean. Its kernel runs when this returns, unless it is `stopped`. */
export async function load(
  storage: Storage,
  spares: Spares,
  state: Runnable,
  { stopped = false, beforeRunning }: LoadOptions = {},
): Promise<Qemu> {
  await allDone(blobsOf(state).map((blob) => storage.blobs.bring(blob)));
  let qemu: Qemu | undefined;
  try {
    qemu = await spares.take(specOf(storage, state));
    // The files are put in place while they are being checked, and nothing runs until they have been.
    const [devices] = await allDone([
      applyDelta(storage, qemu, state.memory),
      attachDisks(storage, qemu, state),
      verifyState(storage, state),
    ]);
    stopUnusedTimer(devices);
    await beforeRunning?.(qemu);
    await qemu.load(devices, { stopped });
    return qemu;
  } catch (error) {
    await qemu?.destroy();
    // Damage is what to report, even if QEMU tripped over it first.
    await verifyState(storage, state);
    throw error;
  }
}
