import { type Actor, visibleTo } from "../accounts/actor.ts";
import { requireUnrevoked } from "../accounts/keys.ts";
import type { Event } from "../schema/events.ts";
import { afterCommit, type Tx } from "../store/store.ts";
import { fromJson, toJson } from "../store/tables.ts";
import type { Core } from "./core.ts";

export const KEPT_EVENTS = 100_000;

export type Happening = Pick<Event, "type" | "cause"> & Partial<Pick<Event, "detail" | "status">>;

/** For an event's `durationMs`, from a reading of `performance.now()`. */
export function msSince(began: number): number {
  return Math.round((performance.now() - began) * 10) / 10;
}

export async function recordEvent(
  core: Core,
  tx: Tx,
  sandbox: { id: string; accountId: string },
  { type, cause, detail = {}, status = null }: Happening,
): Promise<void> {
  const at = core.clock.now();
  const event = { type, accountId: sandbox.accountId, sandboxId: sandbox.id, status, cause };
  await tx
    .insertInto("events")
    .values({ ...event, detail: toJson(detail), at })
    .execute();
  afterCommit(tx, () => core.signals.emit("event", { ...event, detail, at: new Date(at).toISOString() }));
}

export interface EventFilter {
  sandboxId?: string | undefined;
  /** The id of the last event that the reader has. */
  after?: number | undefined;
  newestFirst?: boolean;
  limit: number;
}

export async function readEvents(core: Core, actor: Actor, filter: EventFilter): Promise<Event[]> {
  const { sandboxId, after, newestFirst, limit } = filter;
  let query = visibleTo(actor, core.store.db.selectFrom("events").selectAll())
    .orderBy("id", newestFirst ? "desc" : "asc")
    .limit(limit);

  if (sandboxId) query = query.where("sandboxId", "=", sandboxId);
  if (after !== undefined) query = query.where("id", newestFirst ? "<" : ">", after);
  return (await query.execute()).map((row) => ({
    ...row,
    detail: fromJson(row.detail),
    at: new Date(row.at).toISOString(),
  }));
}

export async function latestEventId(core: Core): Promise<number> {
  const latest = await core.store.db
    .selectFrom("events")
    .select("id")
    .orderBy("id", "desc")
    .limit(1)
    .executeTakeFirst();
  return latest?.id ?? 0;
}

/** Every event after `after`, for ever. It reads the database, so a slow reader costs no memory and misses nothing. */
export async function* followEvents(
  core: Core,
  actor: Actor,
  { sandboxId, after }: { sandboxId: string | undefined; after: number },
  signal: AbortSignal,
): AsyncGenerator<Event> {
  let wake = (): void => {};
  const nudge = (): void => wake();
  const nudgeIfVisible = (event: Omit<Event, "id">): void => {
    if ((actor.admin || event.accountId === actor.accountId) && (!sandboxId || event.sandboxId === sandboxId)) nudge();
  };
  // The timer finds what other nodes wrote.
  const timer = setInterval(nudge, 500);
  core.signals.on("event", nudgeIfVisible);
  try {
    for (let cursor = after; !signal.aborted; ) {
      const nudged = new Promise<void>((resolve) => {
        wake = resolve;
      });
      const latest = await latestEventId(core);
      const events = await readEvents(core, actor, { sandboxId, after: cursor, limit: 500 });
      await requireUnrevoked(core.store.db, actor);
      yield* events;
      // Past other accounts' events too, or each look would scan them again.
      cursor = events.at(-1)?.id ?? Math.max(cursor, latest);
      if (events.length === 0) await nudged;
    }
  } finally {
    clearInterval(timer);
    core.signals.off("event", nudgeIfVisible);
  }
}

export async function pruneEvents(core: Core): Promise<void> {
  const oldest = (await latestEventId(core)) - KEPT_EVENTS;
  await core.store.write((tx) => tx.deleteFrom("events").where("id", "<=", oldest).execute(), { durable: false });
}
