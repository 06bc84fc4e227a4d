/** Finishes the records of operations that were cut short: by a crash, or by a disk too full to record their failure. */
import type { SandboxRow } from "../store/tables.ts";
import type { Core } from "./core.ts";
import { erase } from "./create.ts";
import { pause } from "./pause.ts";
import { inBackground } from "./promises.ts";
import { note } from "./records.ts";
import { resume } from "./resume.ts";

/** For a caller that has the sandbox's turn. */
export async function settle(core: Core, row: SandboxRow): Promise<void> {
  if (row.status === "PENDING") return core.store.write((tx) => erase(core, tx, row));
  // A promise stays written down until it is kept, in case this daemon dies too.
  const [transition, active] = [row.promised ? row.transition : null, row.vmId ? 1 : 0] as const;
  if (transition !== row.transition || active !== row.active) await note(core, row.id, { transition, active });
}

export function keepPromise(core: Core, { id, promised }: SandboxRow): void {
  if (promised === "pause") inBackground(core, id, pause(core, id, { by: "user" }));
  if (promised === "resume") inBackground(core, id, resume(core, id, { cause: "user" }));
}

/** Looks for sandboxes that are in the middle of something which nobody is doing. */
export async function settleAbandoned(core: Core): Promise<void> {
  const unsettled = core.store.db
    .selectFrom("sandboxes")
    .selectAll()
    .where("active", "=", 1)
    .where("nodeId", "=", core.node.id)
    .where((row) => row.or([row("vmId", "is", null), row("transition", "is not", null)]));
  for (const { id } of await unsettled.execute()) {
    if (core.queues.busy(id)) continue;
    await core.queues.run(id, async () => {
      const row = await unsettled.where("id", "=", id).executeTakeFirst();
      if (row) await settle(core, row).then(() => keepPromise(core, row));
    });
  }
}
