/** Suspends idle sandboxes when the node lacks the memory for another. */
import type { Tx } from "../store/store.ts";
import type { Core, Live } from "./core.ts";
import { heldUntil } from "./find.ts";
import { unlessUsed } from "./idle.ts";
import { admit, type Demand, MemoryShortage, memoryShortage } from "./limits.ts";
import { pauseNow } from "./pause.ts";

/** Longest idle first. One whose turn is taken is left out, since it may be the one that is waiting for room. */
function suspendable(core: Core): Live[] {
  const now = core.clock.now();
  const idleMs = ({ row }: Live): number => core.activities.peek(row.id)?.idleMs(now, heldUntil(row)) ?? 0;
  return [...core.live.values()]
    .filter((live) => live.vm && live.row.autoSuspendSecs > 0 && !core.queues.busy(live.row.id) && idleMs(live) > 0)
    .sort((a, b) => idleMs(b) - idleMs(a));
}

/** Suspends idle sandboxes until the node has memory for the demand, or none is left. `admit` then decides. */
export async function makeRoom(core: Core, { count, memoryMiB }: Pick<Demand, "count" | "memoryMiB">): Promise<void> {
  // Nobody is put to sleep for a demand that could never fit.
  if (count * memoryMiB > (core.settings.maxMemoryMib ?? Number.POSITIVE_INFINITY)) return;
  const tried = new Set<string>();
  while (await memoryShortage(core, core.store.db, count, memoryMiB)) {
    const victim = suspendable(core).find(({ row }) => !tried.has(row.id));
    const vm = victim?.vm;
    if (!vm) return;
    tried.add(victim.row.id);
    await unlessUsed(core, victim, (signal) => pauseNow(core, victim.row.id, { by: "idle", signal })).catch(() => {});
    // Its memory is free once its process has gone.
    await core.queues.run(vm.id, async () => {});
  }
}

/** Runs `admitted` in the transaction that admits the demand, making room on the node first if that is all it lacks. */
export async function withRoom<T>(core: Core, demand: Demand, admitted: (tx: Tx) => Promise<T>): Promise<T> {
  const attempt = (): Promise<T> =>
    core.store.write((tx) => admit(core, tx, demand).then(() => admitted(tx)), { durable: false });
  try {
    return await attempt();
  } catch (error) {
    if (!(error instanceof MemoryShortage)) throw error;
    await makeRoom(core, demand);
    return attempt();
  }
}
