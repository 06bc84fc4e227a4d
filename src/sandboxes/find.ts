/** Reading sandboxes. None of this wakes one or counts as its activity. */
import type { Expression, ExpressionBuilder, SqlBool } from "kysely";
import { type Actor, notFound, referredTo, visibleTo } from "../accounts/actor.ts";
import type { Page } from "../schema/basics.ts";
import type { ListSandboxes, Sandbox } from "../schema/sandboxes.ts";
import { whollyCopied } from "../states/copies.ts";
import { writtenDiskBytes } from "../states/save.ts";
import { type Paging, readPage } from "../store/paging.ts";
import { fromJson, type SandboxRow, type Tables } from "../store/tables.ts";
import type { Core } from "./core.ts";

/** A name means the sandbox that has it now, or else the last one that had it. */
export async function findSandbox(core: Core, actor: Actor, reference: string): Promise<SandboxRow> {
  const row = await referredTo(actor, reference, core.store.db.selectFrom("sandboxes").selectAll())
    .orderBy((row) => row("terminatedBy", "is not", null))
    .orderBy("createdAt", "desc")
    .limit(1)
    .executeTakeFirst();
  if (!row) throw notFound("sandbox", reference);
  return row;
}

export interface SandboxFilter extends Paging, Pick<ListSandboxes, "status" | "accountId"> {
  /** A value of undefined matches any. */
  labels?: [key: string, value: string | undefined][];
  /** A further condition, for an adapter whose filters are its own. */
  where?: (row: ExpressionBuilder<Tables, "sandboxes">) => Expression<SqlBool>;
}

export function listSandboxes(core: Core, actor: Actor, filter: SandboxFilter): Promise<Page<SandboxRow>> {
  let query = visibleTo(actor, core.store.db.selectFrom("sandboxes").selectAll());
  query = filter.status?.length ? query.where("status", "in", filter.status) : query.where("terminatedBy", "is", null);
  if (filter.accountId) query = query.where("accountId", "=", filter.accountId);
  if (filter.where) query = query.where(filter.where);
  for (const [key, value] of filter.labels ?? []) {
    query = query.where(({ exists, selectFrom }) => {
      const label = selectFrom("labels")
        .select("key")
        .whereRef("sandboxId", "=", "sandboxes.id")
        .where("key", "=", key);
      return exists(value === undefined ? label : label.where("value", "=", value));
    });
  }
  return readPage(query, filter);
}

export function heldUntil(row: SandboxRow): number {
  return Math.max(0, ...fromJson(row.awakeHolds).map(({ until }) => until));
}

export function diskCount(row: SandboxRow): number {
  return 1 + fromJson(row.volumes).length;
}

export function toTimestamp<T extends number | null>(ms: T): T extends null ? null : string;
export function toTimestamp(ms: number | null): string | null {
  return ms === null ? null : new Date(ms).toISOString();
}

export async function present(core: Core, rows: SandboxRow[]): Promise<Sandbox[]> {
  const stored = await core.states.exclusiveBytes(rows.map(({ id }) => id));
  const paused = core.settings.s3Url ? rows.filter(({ status }) => status === "PAUSED") : [];
  const replicated = await whollyCopied(
    core.store.db,
    paused.map(({ id }) => id),
  );
  const now = core.clock.now();
  return rows.map((row) => {
    const vm = core.live.get(row.id)?.vm;
    return {
      id: row.id,
      name: row.name,
      accountId: row.accountId,
      image: row.image,
      labels: fromJson(row.labels),
      cpuCores: row.cpuCores,
      memoryMiB: row.memoryMiB,
      diskGiB: row.diskGiB,
      status: row.status,
      transition: row.transition,
      pausedBy: row.pausedBy,
      terminatedBy: row.terminatedBy,
      errorMessage: row.errorMessage,
      recoveredFrom: row.recoveredFrom,
      autoSuspendSecs: row.autoSuspendSecs,
      onIdle: row.onIdle,
      timeoutMinutes: row.timeoutMinutes,
      onTimeout: row.onTimeout,
      expiresAt: toTimestamp(row.expiresAt),
      wakeAt: toTimestamp(row.wakeAt),
      awakeBecause: (vm && core.activities.peek(row.id)?.reasons(now, heldUntil(row))) ?? [],
      volumes: fromJson(row.volumes).map(({ volumeId, ...mount }) => ({ ...mount, copy: volumeId === null })),
      parentId: row.parentId,
      storedBytes: (stored.get(row.id) ?? 0) + (vm ? writtenDiskBytes(vm.directory, diskCount(row)) : 0),
      replicated: replicated.has(row.id),
      nodeId: row.nodeId,
      createdAt: toTimestamp(row.createdAt),
      statusSince: toTimestamp(row.statusSince),
    };
  });
}

export async function presentOne(core: Core, row: SandboxRow): Promise<Sandbox> {
  return (await present(core, [row]))[0] as Sandbox;
}

/** For filtering a list that is already narrowed to the actor: an id that matches nothing is not an error. */
export async function sandboxFilter(core: Core, actor: Actor, reference: string): Promise<string> {
  return /^sbx[a-z0-9]{16}$/.test(reference) ? reference : (await findSandbox(core, actor, reference)).id;
}
