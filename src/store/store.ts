import type { Kysely, RawBuilder, Transaction } from "kysely";
import type { Tables } from "./tables.ts";

export type Db = Kysely<Tables>;
export type Tx = Transaction<Tables>;

export interface WriteOptions {
  /** False for a write that must outlast the daemon but may be lost in a power cut. */
  durable?: boolean;
}

export interface Store {
  /** For reading. Inside `write`, use the transaction instead. */
  readonly db: Db;
  /** Writes happen one at a time. `work` may run twice, so it touches nothing but the database. */
  write<T>(work: (tx: Tx) => Promise<T>, options?: WriteOptions): Promise<T>;
  /** The time by the database's clock, in milliseconds since 1970, which leases go by. */
  readonly now: RawBuilder<number>;
  /** From here on, a write fails unless the node still has this fencing number. */
  fence(node: { id: string; epoch: number }): void;
  /** Rewrites the database's files, so that they no longer hold what was deleted or overwritten. */
  eraseDeleted(): Promise<void>;
  /** False until a large database has passed `requireIntact`. Meanwhile, what it does not name may still be wanted. */
  readonly isChecked: boolean;
  /** Puts off work until `isChecked`, which is false now, becomes true. */
  afterCheck(work: () => void): void;
  /** Fails if its indexes are damaged, and then it cannot be opened again. */
  requireIntact(signal: AbortSignal): Promise<void>;
  /** Occasional upkeep. */
  maintain(): Promise<void>;
  close(): Promise<void>;
}

const effectsOf = new WeakMap<Tx, (() => void)[]>();

export function afterCommit(tx: Tx, effect: () => void): void {
  effectsOf.get(tx)?.push(effect);
}

/** Calls `work` in a transaction. `committedAnyway` tells whether one whose commit failed went through all the same. */
export async function transact<T>(
  db: Db,
  work: (tx: Tx) => Promise<T>,
  committedAnyway: () => Promise<boolean> = async () => false,
): Promise<T> {
  const effects: (() => void)[] = [];
  let done: { result: T } | undefined;
  try {
    await db.transaction().execute(async (tx) => {
      effectsOf.set(tx, effects);
      done = { result: await work(tx) };
    });
  } catch (error) {
    if (!done || !(await committedAnyway())) throw error;
  }
  for (const effect of effects) effect();
  return done?.result as T;
}

export async function readValue(db: Db, key: string): Promise<string | undefined> {
  return (await db.selectFrom("meta").select("value").where("key", "=", key).executeTakeFirst())?.value;
}

export async function putValue(tx: Tx, key: string, value: string): Promise<void> {
  const insert = tx.insertInto("meta").values({ key, value });
  await insert.onConflict((conflict) => conflict.column("key").doUpdateSet({ value })).execute();
}

/** A value that is made once and then shared by all who use the database. */
export function sharedValue(store: Store, key: string, make: () => string | Promise<string>): Promise<string> {
  return store.write(async (tx) => {
    const found = await readValue(tx, key);
    const value = found ?? (await make());
    if (found === undefined) await putValue(tx, key, value);
    return value;
  });
}
