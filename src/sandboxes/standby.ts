/**
 * A template that is already loaded, with its processes frozen, waiting to become the next sandbox made from it.
 * A create then costs only its identity.
 */
import { setTimeout as sleep } from "node:timers/promises";
import { settlesWithin } from "../deadline.ts";
import { Guest } from "../guest/guest.ts";
import { rehearseThaw } from "../guest/system.ts";
import { loadVm, specOf } from "../states/load.ts";
import { blobsOf, type Loadable, ownBytes } from "../states/manifest.ts";
import type { Vm } from "../vm/vm.ts";
import type { Running } from "./capture.ts";
import type { Core } from "./core.ts";

const REHEARSAL_MS = 30_000;

const guests = new WeakMap<Vm, Guest>();

function keyOf(state: Loadable): string {
  return blobsOf(state)
    .map(({ id }) => id)
    .join();
}

/** Does nothing unless the state is an image's, ready to run. Its files must be kept by a lease right now. */
export function prepareStandby(core: Core, state: Loadable): void {
  const { memory } = state;
  if (ownBytes(state) > 0 || !memory.clean || memory.mounted < memory.machine.disks) return;
  const spec = specOf(core.states, state);
  core.spares.keep(keyOf(state), spec, async () => {
    using lease = core.states.lease();
    lease.keep(state);
    // After the answer to the create that used the last one has gone out.
    await sleep(1);
    const vm = await loadVm(core.states, core.spares, state);
    core.spares.prepare(spec);
    try {
      const guest = new Guest(memory.machine, state.defaults);
      guest.channel.open(await vm.connectChannel(), { midFrame: false });
      if (!(await settlesWithin(REHEARSAL_MS, rehearseThaw(guest)))) throw new Error("the guest did not answer");
      guests.set(vm, guest);
      return vm;
    } catch (error) {
      await vm.destroy();
      throw error;
    }
  });
}

/** Its session is open and held. */
export async function claimStandby(core: Core, state: Loadable): Promise<Running | undefined> {
  const vm = await core.spares.claim(keyOf(state));
  const guest = vm && guests.get(vm);
  return guest && { vm, guest };
}
