/** What is due at a set time: timeouts, scheduled wakes, and the expiry of checkpoints and snapshots. */
import type { SandboxRow } from "../store/tables.ts";
import type { Core } from "./core.ts";
import { terminateNow } from "./end.ts";
import { pauseNow } from "./pause.ts";
import { change, readRow } from "./records.ts";
import { resumeNow } from "./resume.ts";
import { removeSaved } from "./saved.ts";

const RETRY_MS = 5000;
const AT_ONCE = 50;

const retryAt = new WeakMap<Core, Map<string, number>>();

async function actOnDeadlines(core: Core, id: string): Promise<void> {
  const row = await readRow(core.store.db, id);
  const isDue = (at: number | null): boolean => at !== null && at <= core.clock.now();
  // A deadline fires once, but one that has been set since is yet to fire.
  const spent = (column: "expiresAt" | "wakeAt") => (current: SandboxRow) =>
    current[column] === row[column] ? { [column]: null } : {};
  const spend = (column: "expiresAt" | "wakeAt"): Promise<SandboxRow> =>
    core.store.write(async (tx) => change(core, tx, id, spent(column)(await readRow(tx, id))), { durable: false });
  if (isDue(row.expiresAt)) {
    if (row.onTimeout === "terminate") await terminateNow(core, id, "timeout");
    else if (row.status === "ERROR") await spend("expiresAt");
    else await pauseNow(core, id, { by: "timeout", patch: spent("expiresAt") });
  } else if (isDue(row.wakeAt)) {
    if (row.status === "PAUSED") await resumeNow(core, row, { cause: "schedule" });
    core.activities.of(id).touch(core.clock.now());
    await spend("wakeAt");
  }
}

async function findDue(core: Core, now: number) {
  const { db } = core.store;
  const dueBy = (column: "expiresAt" | "wakeAt") =>
    db.selectFrom("sandboxes").select("id").where(column, "<=", now).where("nodeId", "=", core.node.id);
  return {
    // A plain union would be sorted by id, for which SQLite reads every row.
    due: await (core.node.draining ? dueBy("expiresAt") : dueBy("expiresAt").unionAll(dueBy("wakeAt"))).execute(),
    expired: await db.selectFrom("saved").selectAll().where("expiresAt", "<=", now).limit(AT_ONCE).execute(),
  };
}

/** Resolves once all that is due has been tried. What fails is tried again a little later. */
export async function meetDeadlines(core: Core): Promise<void> {
  // Looks must not pile up while the database is away.
  if (core.queues.busy("deadlines")) return;
  const now = core.clock.now();
  const waiting = retryAt.get(core) ?? new Map<string, number>();
  retryAt.set(core, waiting);
  for (const [id, at] of waiting) if (at <= now) waiting.delete(id);

  const { due, expired } = await core.queues.run("deadlines", () => findDue(core, now));
  const ready = due.filter(({ id }) => !waiting.has(id) && !core.queues.busy(id)).slice(0, AT_ONCE);
  await Promise.all([
    ...ready.map(({ id }) =>
      core.queues.run(id, () => actOnDeadlines(core, id)).catch(() => waiting.set(id, now + RETRY_MS)),
    ),
    ...expired.map((saved) => core.store.write((tx) => removeSaved(core, tx, saved, "expired"))),
  ]);
}
