import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { Kysely, PostgresDialect, type PostgresPool, sql } from "kysely";
import pg from "pg";
import { messageOf, TorporError } from "../schema/errors.ts";
import { migrate } from "./migrations.ts";
import { connectionOf, explainConnection } from "./postgres-tls.ts";
import { putValue, readValue, type Store, type Tx, transact } from "./store.ts";
import type { Tables } from "./tables.ts";

const CONNECT_MS = 3000;
const QUERY_MS = 15_000;
/** How long a read waits for a database that is restarting. A write waits for as long as it takes. */
const PATIENCE_MS = 10_000;
/** Ends the transaction of a node that was cut off while it held the write lock. */
const ABANDONED = "8s";
/**
 * Taken by every write, so that writes are serial as in SQLite and events commit in the order of their ids. A pooler may
 * give each transaction another session, so no setting, lock or prepared statement outlasts one.
 */
const LOCK = sql`select set_config('idle_in_transaction_session_timeout', ${ABANDONED}, true), pg_advisory_xact_lock(${0x746f7270})`;

class Outage extends TorporError {
  constructor(cause: unknown) {
    super("unavailable", `The database cannot be reached: ${messageOf(cause)}`, { cause });
  }
}

/** An error that PostgreSQL did not send, or that says it is going away, has given up on this session or is now a standby. */
function isConnectionTrouble(error: unknown): boolean {
  return !(error instanceof pg.DatabaseError) || /^(08|53300|57P|25P03|25006)/.test(error.code ?? "");
}

/** Waits for a connection, turns connection trouble into `Outage`, and never reuses a connection that had any. */
function patientPool(pool: pg.Pool, stopping: AbortSignal): PostgresPool {
  const connect = async (deadline: number): Promise<pg.PoolClient> => {
    try {
      return await pool.connect();
    } catch (error) {
      if (!isConnectionTrouble(error)) throw error;
      if (stopping.aborted || performance.now() > deadline) throw new Outage(error);
      return sleep(200).then(() => connect(deadline));
    }
  };
  const checkOut = async () => {
    const client = await connect(performance.now() + PATIENCE_MS);
    let broken: Outage | undefined;
    const query = async (text: string, values: unknown[]): Promise<pg.QueryResult> => {
      if (broken) throw broken;
      return client.query(text, values).catch((error: unknown) => {
        broken = isConnectionTrouble(error) ? new Outage(error) : undefined;
        throw broken ?? error;
      });
    };
    return { query, release: () => client.release(broken) };
  };
  // Kysely's type also lists cursors, which are not used.
  return { connect: checkOut, end: () => pool.end() } as unknown as PostgresPool;
}

export async function openPostgres(url: string, stopping: AbortSignal): Promise<Store> {
  const refuse = (cause: unknown): never => {
    throw new Error(`TORPOR_DATABASE_URL: ${explainConnection(cause)}`, { cause });
  };
  const connection = await Promise.resolve(url).then(connectionOf).catch(refuse);
  const types = new pg.TypeOverrides();
  types.setTypeParser(pg.types.builtins.INT8, Number);
  const pool = new pg.Pool({
    ...{ ...connection, types, application_name: "torpor", keepAlive: true, idleTimeoutMillis: 0 },
    ...{ connectionTimeoutMillis: CONNECT_MS, query_timeout: QUERY_MS },
  });
  // A connection that breaks is dropped, and its query, if it has one, fails.
  pool.on("error", () => {}).on("connect", (client) => client.on("error", () => {}));
  const db = new Kysely<Tables>({ dialect: new PostgresDialect({ pool: patientPool(pool, stopping) }) });
  let lease: { id: string; epoch: number } | undefined;
  let lastWrite: Promise<unknown> = Promise.resolve();

  async function throughOutages<T>(attempt: () => Promise<T>): Promise<T> {
    for (;;) {
      try {
        return await attempt();
      } catch (error) {
        if (!(error instanceof Outage) || stopping.aborted) throw error;
        await sleep(100);
      }
    }
  }

  /**
   * What a VM does next depends on whether its pause was committed, so that is never guessed. Each write leaves a
   * receipt, since PostgreSQL may give a transaction's id to another after a crash.
   */
  function attempt<T>(work: (tx: Tx) => Promise<T>): Promise<T> {
    const [fence, receipt] = [lease, randomUUID()];
    const key = `write:${fence?.id}`;
    const locked = async (tx: Tx): Promise<T> => {
      await LOCK.execute(tx);
      if (!fence) return work(tx);
      const node = await tx.selectFrom("nodes").select("epoch").where("id", "=", fence.id).executeTakeFirst();
      if (node?.epoch !== fence.epoch) throw new TorporError("unavailable", "This node has lost its lease.");
      await putValue(tx, key, receipt);
      return work(tx);
    };
    // The lock waits for a commit that is still under way. The writes before the fence are harmless to repeat.
    const lastReceipt = (tx: Tx): Promise<string | undefined> => LOCK.execute(tx).then(() => readValue(tx, key));
    const wasCommitted = async (): Promise<boolean> =>
      fence !== undefined && (await throughOutages(() => db.transaction().execute(lastReceipt))) === receipt;
    return transact(db, locked, wasCommitted);
  }

  const store: Store = {
    db,
    now: sql<number>`(extract(epoch from clock_timestamp()) * 1000)::bigint`,
    fence: (node) => {
      lease = node;
    },
    write<T>(work: (tx: Tx) => Promise<T>): Promise<T> {
      // Waiting here rather than on the lock leaves the other connections free for reads and the lease.
      const result = lastWrite.then(() => throughOutages(() => attempt(work)));
      lastWrite = result.catch(() => {});
      return result;
    },
    // Its own backups and write-ahead log are beyond reach.
    eraseDeleted: async () => void (await sql`vacuum full "sandboxes", "saved", "images"`.execute(db)),
    isChecked: true,
    afterCheck: (work) => work(),
    requireIntact: async () => {},
    maintain: async () => {},
    close: () => db.destroy(),
  };
  await attempt((tx) => migrate(tx, "postgres")).catch(async (cause: unknown) => {
    await db.destroy();
    refuse(cause);
  });
  return store;
}
