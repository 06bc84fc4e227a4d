/** Opens the database that a home belongs with. */

import { randomUUID } from "node:crypto";
import { existsSync, readFileSync } from "node:fs";
import { rename, rm } from "node:fs/promises";
import { join } from "node:path";
import type { Logger } from "pino";
import type { Settings } from "../settings/settings.ts";
import { openSqlite } from "../store/sqlite.ts";
import { type Store, sharedValue } from "../store/store.ts";
import { openVault, type Vault } from "../store/vault.ts";
import { publishPrivate, readNodeId, readSecretKey } from "./home.ts";
import { moveInto } from "./move-database.ts";

function databaseId(store: Store): Promise<string> {
  return sharedValue(store, "id", randomUUID);
}

/** Files that a database does not name are deleted, so a home must never meet the wrong one. */
function wrongDatabase(home: string, what: string): Error {
  return new Error(`The saved state in ${home} belongs with another database than ${what}. Nothing was changed.`);
}

/** A single machine's home that is given a cluster's database moves into it, with all that it holds. */
export async function openDatabase(
  { home, databaseUrl, secretKey }: Settings,
  log: Logger,
  stopping: AbortSignal,
): Promise<{ store: Store; vault: Vault }> {
  const [file, marker] = [join(home, "torpor.db"), join(home, "database-id")];
  const expected = existsSync(marker) ? readFileSync(marker, "utf8").trim() : undefined;
  if (expected && !databaseUrl && !existsSync(file)) {
    throw wrongDatabase(home, "a new one: restore its torpor.db, or set TORPOR_DATABASE_URL if it is a cluster's node");
  }
  const store = databaseUrl
    ? await (await import("../store/postgres.ts")).openPostgres(databaseUrl, stopping)
    : await openSqlite(file);
  try {
    const id = await databaseId(store);
    const moving = databaseUrl !== undefined && existsSync(file);
    if (expected && expected !== id && !moving) throw wrongDatabase(home, databaseUrl ? "TORPOR_DATABASE_URL" : file);
    const homeKey = await readSecretKey(home);
    // The empty passphrase opens the database of a cluster that has had no key until now.
    const vault = await openVault(store, [secretKey ?? homeKey, homeKey, ""]);
    if (moving && expected !== id) {
      const single = await openSqlite(file);
      try {
        await single.requireIntact(stopping);
        const old = await openVault(single, [secretKey ?? homeKey, homeKey]);
        await moveInto(store, single.db, await readNodeId(home), (text) => old.handOver(text, vault));
      } finally {
        await single.close();
      }
    }
    if (expected !== id) await publishPrivate(marker, id);
    if (moving) {
      await rename(file, `${file}.moved`);
      await rm(`${file}-ballast`, { force: true });
      log.info("This home has moved into the cluster. Its old database is torpor.db.moved.");
    }
    return { store, vault };
  } catch (error) {
    await store.close();
    throw error;
  }
}
