import { freemem, totalmem } from "node:os";
import pLimit from "p-limit";
import type { Node } from "../schema/nodes.ts";
import { allDone, MIB } from "../states/save.ts";
import type { Core } from "./core.ts";
import { toTimestamp } from "./find.ts";
import { freeDiskBytes } from "./limits.ts";
import { pauseNow } from "./pause.ts";

export async function describeNode(core: Core): Promise<Node> {
  const counts = await core.store.db
    .selectFrom("sandboxes")
    .select(({ fn }) => ["status", fn.countAll().as("count")])
    .where("nodeId", "=", core.node.id)
    .where("terminatedBy", "is", null)
    .groupBy("status")
    .execute();
  const count = (wanted: string): number => Number(counts.find(({ status }) => status === wanted)?.count ?? 0);
  const { id, arch, accel, draining } = core.node;
  return {
    ...{ id, url: null, status: draining ? "DRAINING" : "READY", arch, accel },
    memoryMiB: Math.round(totalmem() / MIB),
    freeMemoryMiB: Math.round(freemem() / MIB),
    freeDiskBytes: freeDiskBytes(core),
    running: count("RUNNING"),
    paused: count("PAUSED"),
    seenAt: toTimestamp(core.clock.now()),
  };
}

/** Suspends every sandbox on this node, and starts none until `core.node.draining` is cleared. */
export async function drain(core: Core): Promise<void> {
  core.node.draining = true;
  const active = core.store.db
    .selectFrom("sandboxes")
    .select("id")
    .where("active", "=", 1)
    .where("nodeId", "=", core.node.id);
  const limit = pLimit(4);
  const suspend = (id: string): Promise<unknown> =>
    core.queues.run(id, async () => core.live.get(id)?.vm && pauseNow(core, id, { by: "drain" }));
  await allDone((await active.execute()).map(({ id }) => limit(suspend, id)));
}
