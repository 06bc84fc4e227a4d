import { sql } from "kysely";
import type { Blob } from "../blobs/blobs.ts";
import type { Settings } from "../settings/settings.ts";
import { putValue, readValue, type Tx } from "../store/store.ts";
import type { LedgerRow } from "../store/tables.ts";

export type Use = Pick<LedgerRow, "accountId" | "sandboxId" | "kind"> &
  Partial<Pick<LedgerRow, "cpuCores" | "memoryMiB" | "diskGiB" | "storedBytes">>;

const NOTHING = { cpuCores: 0, memoryMiB: 0, diskGiB: 0, storedBytes: 0 };

/** If the clock was set back, no time is billed negatively. */
function endAt(now: number) {
  return { endedAt: sql<number>`case when "startedAt" > ${now} then "startedAt" else ${now} end` };
}

/** The record of what was used when. It is written in the transaction that changes the use. */
export class Ledger {
  readonly #rates: Pick<LedgerRow, "cpuRate" | "memoryRate" | "diskRate" | "checkpointRate">;

  constructor({ rateCpu, rateMemory, rateDisk, rateCheckpoint }: Settings) {
    this.#rates = { cpuRate: rateCpu, memoryRate: rateMemory, diskRate: rateDisk, checkpointRate: rateCheckpoint };
  }

  /** Ends the subject's open stretch, and starts another unless `use` is null. */
  async bill(tx: Tx, now: number, subjectId: string, use: Use | null): Promise<void> {
    const open = tx.updateTable("ledger").where("subjectId", "=", subjectId).where("endedAt", "is", null);
    const ended = await open.set(endAt(now)).returning("endedAt").executeTakeFirst();
    if (!use) return;
    const stretch = { ...NOTHING, ...use, ...this.#rates, subjectId, startedAt: ended?.endedAt ?? now };
    await tx.insertInto("ledger").values(stretch).execute();
  }

  /** For a use that has just ended, and that went on beside the sandbox's own. */
  async billPast(tx: Tx, now: number, ms: number, use: Use): Promise<void> {
    const stretch = { subjectId: `${use.sandboxId}:${now}`, startedAt: now - ms, endedAt: now };
    await tx
      .insertInto("ledger")
      .values({ ...NOTHING, ...use, ...this.#rates, ...stretch })
      .execute();
  }

  /** Starts billing those of the files that are not billed yet. A file is billed once, however many states have it. */
  async billFiles(
    tx: Tx,
    now: number,
    payer: Pick<Use, "accountId" | "sandboxId">,
    files: readonly Blob[],
  ): Promise<void> {
    if (files.length === 0) return;
    const { accountId, sandboxId } = payer;
    const each = { ...NOTHING, ...this.#rates, accountId, sandboxId, kind: "stored", startedAt: now } as const;
    await tx
      .insertInto("ledger")
      .values(files.map(({ id, bytes }) => ({ ...each, subjectId: id, storedBytes: bytes })))
      .onConflict((conflict) => conflict.doNothing())
      .execute();
  }

  /** For files that a checkpoint or snapshot of this sandbox has let go of. One that another still has is billed to that. */
  async releaseFiles(tx: Tx, now: number, sandboxId: string, ids: string[]): Promise<void> {
    if (ids.length === 0) return;
    const keepers = tx
      .selectFrom("blobRefs")
      .innerJoin("saved", "saved.id", "blobRefs.holder")
      .select(["saved.accountId", "saved.sandboxId"])
      .limit(1);
    const released = await tx
      .updateTable("ledger")
      .set(endAt(now))
      .where("subjectId", "in", ids)
      .where("endedAt", "is", null)
      // Written so that the database goes by the files, and not by all that the sandbox was ever billed for.
      .where(sql<boolean>`"sandboxId" || '' = ${sandboxId}`)
      .where(({ not, exists }) =>
        not(
          exists(
            keepers.where("blobId", "=", sql.ref<string>("ledger.subjectId")).where("saved.sandboxId", "=", sandboxId),
          ),
        ),
      )
      .returning(["subjectId", "storedBytes"])
      .execute();
    for (const { subjectId, storedBytes } of released) {
      const keeper = await keepers.where("blobId", "=", subjectId).executeTakeFirst();
      if (keeper) await this.bill(tx, now, subjectId, { ...keeper, kind: "stored", storedBytes });
    }
  }

  /** After the clock has been set by `stepMs`, keeps the length of these sandboxes' open stretches true. */
  async followClock(tx: Tx, sandboxId: string, stepMs: number): Promise<void> {
    const open = tx.updateTable("ledger").where("subjectId", "=", sandboxId).where("endedAt", "is", null);
    await open.set({ startedAt: sql`"startedAt" + ${stepMs}` }).execute();
  }

  /** New rates hold from now on, and never change what is past. */
  async applyRates(tx: Tx, now: number, nodeId: string): Promise<void> {
    // Only a node's own change of rates calls for reading every open stretch.
    const [key, rates] = [`rates:${nodeId}`, JSON.stringify(this.#rates)];
    if ((await readValue(tx, key)) === rates) return;
    await putValue(tx, key, rates);
    const outdated = await tx
      .selectFrom("ledger")
      .select(["subjectId", "accountId", "sandboxId", "kind", "cpuCores", "memoryMiB", "diskGiB", "storedBytes"])
      .where("endedAt", "is", null)
      .where((where) => where.not(where.and(this.#rates)))
      .execute();
    for (const { subjectId, ...use } of outdated) await this.bill(tx, now, subjectId, use);
  }
}
