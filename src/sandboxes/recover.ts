/** Finishes what was cut short: by the end of the last daemon, or by a disk too full to record a failure. */
import { settlesWithin } from "../async/deadline.ts";
import type { Leftovers } from "../engine/engine.ts";
import type { Db } from "../store/store.ts";
import { recordDeath } from "./death.ts";
import type { Locked, Uses } from "./locked.ts";
import { carryOutRequest } from "./requests.ts";
import type { Sandbox } from "./sandbox.ts";

const START_UP_WAIT_MS = 5000;

interface Parts extends Uses<"store" | "engine" | "snapshots" | "clock" | "log"> {
  nodeId: string;
  sandbox(id: string): Sandbox;
}

function rowsOf(db: Db, nodeId: string) {
  return db.selectFrom("sandboxes").selectAll().where("nodeId", "=", nodeId);
}

async function adopt(parts: Parts, sandbox: Locked, vmId: string, leftovers: Leftovers): Promise<void> {
  using pins = parts.engine.states.pin();
  const state = await pins.require(sandbox.id);
  const vm = await leftovers.adopt(vmId, sandbox.id);
  if (!("reason" in vm)) return sandbox.run(vm, state);
  // The time for which the host was down is not billed as running.
  const at = Math.min(vm.wasRunning ? Number.POSITIVE_INFINITY : leftovers.lastSeenAt, parts.clock.now());
  await recordDeath(parts, sandbox, { vmId, reason: vm.reason, at });
}

/** A home that was restored from a backup has the last save of each sandbox that was running, and no VM. */
async function suspendRestored(sandbox: Locked): Promise<void> {
  const statusSince = sandbox.row.savedAt ?? sandbox.row.statusSince;
  await sandbox.update({
    status: "PAUSED",
    pausedBy: "drain",
    statusSince,
    event: { type: "sandbox.paused", cause: "drain" },
  });
}

async function repair(parts: Parts, sandbox: Locked, leftovers: Leftovers): Promise<void> {
  if (sandbox.row.status === "PENDING") return parts.store.write((tx) => sandbox.erase(tx));
  if (sandbox.row.vmId && sandbox.presence.is !== "running") await adopt(parts, sandbox, sandbox.row.vmId, leftovers);
  if (sandbox.row.status === "RUNNING" && !sandbox.row.vmId) await suspendRestored(sandbox);
  const { row } = sandbox;
  // A request stays written down until it is carried out, in case this daemon dies too.
  const [transition, active] = [row.requested ? row.transition : null, row.vmId ? 1 : 0] as const;
  if (transition !== row.transition || active !== row.active) await sandbox.update({ transition, active });
}

/** At start-up, makes the database, the VMs and the disk agree again, however the last daemon ended. */
export async function recover(parts: Parts, leftovers: Leftovers): Promise<void> {
  const mine = rowsOf(parts.store.db, parts.nodeId);
  // Written so that each half goes by an index, and no sleeper is read.
  const changing = mine.where("transition", "is not", null).where("active", "!=", 1);
  const rows = await mine.where("active", "=", 1).unionAll(changing).execute();
  const report = (err: unknown): void => parts.log.error({ err }, "recovery failed");
  const removeStrays = (): Promise<void> => leftovers.removeAllBut(new Set(rows.map(({ vmId }) => vmId)));
  const work: Promise<void>[] = [];
  if (parts.store.isChecked) work.push(removeStrays());
  else parts.store.afterCheck(() => void removeStrays().catch(report));
  for (const row of rows) {
    const sandbox = parts.sandbox(row.id);
    work.push(sandbox.lock((locked) => repair(parts, locked, leftovers)));
    carryOutRequest(parts, sandbox, row);
  }
  // One VM that is slow to answer delays only the calls to its own sandbox.
  await settlesWithin(START_UP_WAIT_MS, Promise.all(work.map((step) => step.catch(report))));
}

/** Looks for sandboxes that are in the middle of something which nobody is doing. */
export async function repairAbandoned(parts: Parts, leftovers: Leftovers): Promise<void> {
  for (const { id, transition } of await rowsOf(parts.store.db, parts.nodeId)
    .clearSelect()
    .select(["id", "transition"])
    .where("active", "=", 1)
    .execute()) {
    const sandbox = parts.sandbox(id);
    if (sandbox.busy || (sandbox.vm && !transition)) continue;
    await sandbox.lock(async (locked) => {
      await repair(parts, locked, leftovers);
      if (locked.row.status !== "PENDING") carryOutRequest(parts, sandbox, locked.row);
    });
  }
}
