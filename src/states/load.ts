/** Turns a saved state into a running VM. */
import type { Spares } from "../vm/spares.ts";
import type { DiskStack, Vm, VmSpec } from "../vm/vm.ts";
import type { Disk, Loadable, Manifest, Memory } from "./manifest.ts";
import { allDone, MIB, mappedMemory } from "./save.ts";
import type { States } from "./states.ts";

export function specOf(states: States, { machine, base }: Pick<Memory, "machine" | "base">): VmSpec {
  return { machine, memoryFile: states.blobs.path(base) };
}

async function verifyMemory({ blobs }: States, { machine, base, delta }: Memory): Promise<void> {
  await allDone([blobs.verify(base, machine.memoryMiB * MIB), blobs.verify(delta)]);
}

async function verifyDisks({ blobs }: States, disks: readonly Disk[]): Promise<void> {
  await allDone(disks.flatMap(({ layers }) => layers.map((layer) => blobs.verify(layer))));
}

export async function verifyState(states: States, { memory, disks }: Manifest): Promise<void> {
  await allDone([memory && verifyMemory(states, memory), verifyDisks(states, disks)]);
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
export async function loadVm(states: States, spares: Spares, { memory, disks }: Loadable): Promise<Vm> {
  const taking = spares.take(specOf(states, memory));
  try {
    const [devices] = await allDone([
      allDone([verifyMemory(states, memory), taking]).then(([, vm]) => {
        const pool = memory.delta.size > 32 * MIB ? states.bulk : states.quick;
        const target = mappedMemory(vm, memory.machine.memoryMiB);
        return pool.run("applyDelta", states.blobs.path(memory.delta), memory.delta.size, target);
      }),
      allDone([verifyDisks(states, disks), taking, stacksOf(states, disks)]).then(([, vm, stacks]) =>
        vm.attachDisks(stacks),
      ),
    ]);
    const vm = await taking;
    await vm.load(devices);
    return vm;
  } catch (error) {
    await taking.then(
      (vm) => vm.destroy(),
      () => {},
    );
    throw error;
  }
}
