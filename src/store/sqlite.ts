import { rmSync, statSync } from "node:fs";
import { rm, writeFile } from "node:fs/promises";
import Database from "better-sqlite3";
import { Kysely, SqliteDialect, sql } from "kysely";
import { LRUCache } from "lru-cache";
import { TorporError } from "../schema/errors.ts";
import { MIB } from "../schema/units.ts";
import { DATABASE_VERSION, migrate, readVersion } from "./migrations.ts";
import { checkApart, checkNow, mayCheckLater } from "./sqlite-check.ts";
import { type Store, type Tx, transact, type WriteOptions } from "./store.ts";
import type { Tables } from "./tables.ts";

/** Given up when the disk is full, so that failures can still be recorded and sandboxes deleted. */
const BALLAST_BYTES = 4 * MIB;

function isOutOfSpace(error: unknown): boolean {
  return error instanceof Database.SqliteError && /^SQLITE_(FULL|IOERR)/.test(error.code);
}

export async function openSqlite(path: string): Promise<Store> {
  let isChecked = true;
  const waiting: (() => void)[] = [];
  const sqlite = new Database(path);
  const statements = new LRUCache<string, Database.Statement>({ max: 500, memoMethod: (text) => sqlite.prepare(text) });
  const prepare = (text: string): Database.Statement =>
    // SQLite rolls back by itself when the disk is full, and a second rollback would hide that error with its own.
    statements.memo(text === "rollback" && !sqlite.inTransaction ? "select 1" : text);
  const db = new Kysely<Tables>({ dialect: new SqliteDialect({ database: { prepare, close: () => sqlite.close() } }) });
  try {
    const version = await readVersion(db);
    // A migration would copy the damage.
    if (version === DATABASE_VERSION && mayCheckLater(path)) isChecked = false;
    else if (version) checkNow(sqlite);
  } catch (error) {
    sqlite.close();
    if (!(error instanceof Database.SqliteError)) throw error;
    throw new Error(`${path} cannot be read (${error.message}). Restore it from a backup; no saved state was changed.`);
  }
  sqlite.pragma("journal_mode = wal");
  sqlite.pragma("wal_autocheckpoint = 400");
  sqlite.pragma("temp_store = memory");
  const ballast = `${path}-ballast`;
  let synchronous = "";

  const attempt = <T>(work: (tx: Tx) => Promise<T>, durable: boolean): Promise<T> =>
    db.connection().execute((connection) => {
      const wanted = durable ? "full" : "normal";
      if (synchronous !== wanted) sqlite.pragma(`synchronous = ${wanted}`);
      synchronous = wanted;
      return transact(connection, work);
    });

  const store: Store = {
    db,
    now: sql<number>`cast(unixepoch('subsec') * 1000 as integer)`,
    // The home's lock already keeps a second daemon out.
    fence: () => {},
    async write<T>(work: (tx: Tx) => Promise<T>, { durable = true }: WriteOptions = {}): Promise<T> {
      for (let lastTry = false; ; lastTry = true) {
        try {
          return await attempt(work, durable);
        } catch (cause) {
          if (!isOutOfSpace(cause)) throw cause;
          if (lastTry) throw new TorporError("disk_full", "The daemon's disk is full or failing.", { cause });
          rmSync(ballast, { force: true });
        }
      }
    },
    async eraseDeleted(): Promise<void> {
      await sql`vacuum`.execute(db);
      await sql`pragma wal_checkpoint(truncate)`.execute(db);
    },
    async maintain(): Promise<void> {
      if (statSync(ballast, { throwIfNoEntry: false })?.size === BALLAST_BYTES) return;
      await writeFile(ballast, Buffer.alloc(BALLAST_BYTES)).catch(() => rm(ballast, { force: true }));
    },
    get isChecked(): boolean {
      return isChecked;
    },
    afterCheck: (work) => void waiting.push(work),
    async requireIntact(signal: AbortSignal): Promise<void> {
      if (isChecked) return;
      await checkApart(path, signal);
      isChecked = true;
      for (const work of waiting.splice(0)) work();
    },
    close: () => db.destroy(),
  };
  await store.write((tx) => migrate(tx, "sqlite"));
  await store.maintain();
  return store;
}
