/** Turns a saved state into a running VM. */
import type { Spares } from "../vm/spares.ts";
import type { DiskStack, Vm, VmSpec } from "../vm/vm.ts";
import { blobsOf, type Disk, type Loadable, type Manifest, type Memory } from "./manifest.ts";
import { allDone, MIB, mappedMemory } from "./save.ts";
import type { States } from "./states.ts";

export function specOf(states: States, { machine, base }: Pick<Memory, "machine" | "base">): VmSpec {
  return { machine, memoryFile: states.blobs.path(base) };
}

export async function verifyState({ blobs }: States, state: Manifest): Promise<void> {
  await allDone(blobsOf(state).map((blob) => blobs.verify(blob)));
}

export function stacksOf(states: States, disks: readonly Disk[]): Promise<DiskStack[]> {
  return Promise.all(
    disks.map(async ({ layers, sizeGiB }) => ({
      layers: layers.map((layer) => states.blobs.path(layer)),
      blank: await states.blank(sizeGiB),
    })),
  );
}

/** The guest's kernel runs when this returns. Its processes stay frozen if the state is clean. */
export async function loadVm(states: States, spares: Spares, state: Loadable): Promise<Vm> {
  const { memory, disks } = state;
  const { blobs } = states;
  await allDone(blobsOf(state).map((blob) => blobs.bring(blob)));
  const taking = spares.take(specOf(states, memory));
  const applyDelta = async (): Promise<Uint8Array> => {
    const [vm] = await allDone([taking, blobs.verify(memory.delta)]);
    const pool = memory.delta.size > 32 * MIB ? states.bulk : states.quick;
    const target = mappedMemory(vm, memory.machine.memoryMiB);
    // If the process has ended, that says more than a missing file in /proc does.
    const explain = (error: unknown): Promise<never> => vm.ping().then(() => Promise.reject(error));
    return pool.run("applyDelta", blobs.path(memory.delta), memory.delta.size, target).catch(explain);
  };
  try {
    // QEMU opens the layers while they are being checked, and nothing runs until they have been.
    const [, devices, vm] = await allDone([
      allDone(blobsOf(state).map((blob) => blob.id !== memory.delta.id && blobs.verify(blob))),
      applyDelta(),
      taking,
      stacksOf(states, disks).then(async (stacks) => (await taking).attachDisks(stacks)),
    ]);
    await vm.load(devices);
    return vm;
  } catch (error) {
    await taking.then(
      (vm) => vm.destroy(),
      () => {},
    );
    // Damage is what to report, even if QEMU tripped over it first.
    await verifyState(states, state);
    throw error;
  }
}
