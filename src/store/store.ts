import type { Kysely, Transaction } from "kysely";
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
  /** Occasional upkeep. */
  maintain(): Promise<void>;
  close(): Promise<void>;
}

const effectsOf = new WeakMap<Tx, (() => void)[]>();

export function afterCommit(tx: Tx, effect: () => void): void {
  effectsOf.get(tx)?.push(effect);
}

export async function transact<T>(db: Db, work: (tx: Tx) => Promise<T>): Promise<T> {
  const effects: (() => void)[] = [];
  const result = await db.transaction().execute((tx) => {
    effectsOf.set(tx, effects);
    return work(tx);
  });
  for (const effect of effects) effect();
  return result;
}
