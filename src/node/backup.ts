/**
 * A backup is a folder with a home's database as of one moment, the saved files that it names, and the home's keys.
 * Saved files never change, so only new ones are copied. The database is put in place last, in a backup and in a
 * restore, so one that is cut short leaves what was there before.
 */
import { hash } from "node:crypto";
import { existsSync, linkSync, mkdirSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { chmod, copyFile, rename } from "node:fs/promises";
import { join, relative, resolve } from "node:path";
import Database from "better-sqlite3";
import { type Blob, Blobs, isSealed, totalBytes } from "../blobs/blobs.ts";
import { Pool } from "../engine/memory/pool.ts";
import { blobsOf, parseState } from "../engine/state.ts";
import { fileFormat, WORKER } from "../engine/storage.ts";
import { hasCode, messageOf } from "../schema/errors.ts";
import type { SavedRunning } from "../schema/travel.ts";
import { lockHome, makeFolders, publish, publishPrivate, SECRET_KEY_FILE } from "./home.ts";

const DATABASE = { home: "torpor.db", backup: "backup.db" };
const KEYS = ["api-key", SECRET_KEY_FILE, "node-id"];
/** What a folder may have and still be new: from its file system, or from a first copy that was cut short. */
const NOBODYS = ["lost+found", "lock", "database-id.new"];
/** How often the database is read again because the daemon has deleted a file that it named a moment before. */
const TRIES = 10;

export interface Copied {
  files: number;
  newFiles: number;
  newBytes: number;
  /** What is not in the copy. All else is. */
  problems: string[];
}

function textOf(path: string): string | undefined {
  return existsSync(path) ? readFileSync(path, "utf8").trim() : undefined;
}

function withDatabase<T>(path: string, options: Database.Options, use: (db: Database.Database) => T): T {
  let db: Database.Database | undefined;
  try {
    db = new Database(path, { ...options, fileMustExist: true });
    return use(db);
  } catch (cause) {
    throw new Error(`Cannot copy ${path}: ${messageOf(cause)}.`, { cause });
  } finally {
    db?.close();
  }
}

function filesNamedBy(database: string): Blob[] {
  return withDatabase(database, { readonly: true }, (db) => {
    const verdict = db.pragma("integrity_check", { simple: true });
    if (verdict !== "ok") throw new Error(`it is damaged (${verdict})`);
    const named = new Map<string, Blob>();
    for (const manifest of db.prepare<[], string>("select manifest from states").pluck().iterate())
      for (const blob of blobsOf(parseState(manifest))) named.set(blob.id, blob);
    if ([...named.keys()].some((id) => !/^blb\w+$/.test(id))) throw new Error("it names a file that is not Torpor's");
    return [...named.values()];
  });
}

/** Takes a folder that is new, or that has had copies of this same home. */
async function claim(folder: string, databaseId: string): Promise<Disposable> {
  const theirs = textOf(join(folder, "database-id"));
  const names = existsSync(folder) ? readdirSync(folder).filter((name) => !NOBODYS.includes(name)) : [];
  if (names.includes(DATABASE.home))
    throw new Error(`${folder} is a home that is in use, and nothing in it was changed. Give a new folder.`);
  if (theirs ? theirs !== databaseId : names.length > 0)
    throw new Error(`${folder} has ${theirs ? "another home's" : "other"} files in it. Give a new or empty folder.`);
  const lock = await lockHome(folder, `Another daemon, backup or restore is using ${folder}.`);
  await publishPrivate(join(folder, "database-id"), databaseId);
  rmSync(join(folder, "tmp"), { recursive: true, force: true });
  makeFolders(folder);
  return lock;
}

/** Copies the files that `to` lacks, and checks each. A damaged or missing one is left out, so that the rest can be had. */
async function copyFiles(from: string, to: string, wanted: readonly Blob[]): Promise<Copied> {
  const pool = new Pool(WORKER, 0);
  const format = fileFormat(pool, pool);
  const [source, target] = [new Blobs(from, format), new Blobs(join(to, "blobs"), format)];
  target.fetch = async function* (blob, save) {
    if (source.has(blob.id)) yield await save(source.pack(blob));
  };
  const [copied, problems]: [Blob[], string[]] = [[], []];
  try {
    for (const blob of wanted.filter((each) => !isKept(to, each))) {
      rmSync(target.path(blob), { force: true });
      await target.bring(blob).then(
        () => copied.push(blob),
        (error: unknown) =>
          hasCode(error, "state_damaged", "resume_failed") ? problems.push(error.message) : Promise.reject(error),
      );
    }
  } finally {
    await pool.close();
  }
  return { files: wanted.length, newFiles: copied.length, newBytes: totalBytes(copied), problems };
}

function isKept(folder: string, blob: Blob): boolean {
  return isSealed(join(folder, "blobs", blob.id));
}

async function copyKeys(from: string, to: string): Promise<void> {
  for (const name of KEYS) {
    const text = textOf(join(from, name));
    if (text) await publishPrivate(join(to, name), text);
  }
}

/** Copies the database to `draft`, and links the new files that it names into `held`, where the daemon cannot delete them. */
function holdMoment(home: string, destination: string, draft: string, held: string): Blob[] {
  for (let tries = 1; ; tries++) {
    rmSync(draft, { force: true });
    withDatabase(join(home, DATABASE.home), { readonly: true }, (db) => db.prepare("vacuum into ?").run(draft));
    const named = filesNamedBy(draft);
    const gone = named.filter(({ id }) => {
      if (existsSync(join(held, id))) return false;
      try {
        linkSync(join(home, "blobs", id), join(held, id));
        return false;
      } catch (error) {
        if ((error as NodeJS.ErrnoException).code !== "ENOENT") throw error;
        return true;
      }
    });
    if (gone.every((blob) => isKept(destination, blob)) || tries === TRIES) return named;
  }
}

/** `saveRunning` has the home's daemon save its running sandboxes. It gives nothing if there is no daemon. */
export async function backUp(
  home: string,
  destination: string,
  saveRunning: () => Promise<SavedRunning | undefined>,
): Promise<Copied> {
  const databaseId = textOf(join(home, "database-id"));
  if (!databaseId) throw new Error(`${home} is not a home of Torpor's. Set TORPOR_HOME to the one to back up.`);
  if (!existsSync(join(home, DATABASE.home)))
    throw new Error(
      `${home} keeps its database in PostgreSQL, which this cannot copy. Set TORPOR_S3_URL, and back up the database with pg_dump.`,
    );
  if (!/^\.\.(\/|$)/.test(relative(home, destination)))
    throw new Error(`${destination} is inside the home. Give a folder elsewhere.`);
  using _lock = await claim(destination, databaseId);
  const saved = await saveRunning();
  const running = withDatabase(join(home, DATABASE.home), { readonly: true }, (db) =>
    db.prepare<[], string>("select id from sandboxes where status = 'RUNNING'").pluck().all(),
  );
  const unsaved =
    saved?.failed ?? running.map((sandboxId) => ({ sandboxId, message: "No daemon is running to save it." }));

  // Named after the destination, so that the next backup removes what one that was killed has left.
  const held = join(home, "tmp", `backup-${hash("sha256", resolve(destination))}`);
  mkdirSync(held, { recursive: true });
  try {
    const moment = join(destination, "tmp", DATABASE.backup);
    const named = holdMoment(home, destination, moment, held);
    await chmod(moment, 0o600);
    const copied = await copyFiles(held, destination, named);
    await copyKeys(home, destination);
    await publish(join(destination, DATABASE.backup), (draft) => rename(moment, draft));
    const ids = new Set(named.map(({ id }) => id));
    for (const id of readdirSync(join(destination, "blobs"))) if (!ids.has(id)) rmSync(join(destination, "blobs", id));
    const stale = unsaved.map(({ sandboxId, message }) => `Sandbox ${sandboxId} is as it was last saved. ${message}`);
    return { ...copied, problems: [...stale, ...copied.problems] };
  } finally {
    rmSync(held, { recursive: true, force: true });
  }
}

export async function restore(backup: string, home: string): Promise<Copied> {
  const [database, databaseId] = [join(backup, DATABASE.backup), textOf(join(backup, "database-id"))];
  if (!databaseId || !existsSync(database))
    throw new Error(`${backup} is not a finished backup: it has no ${DATABASE.backup}.`);
  if (existsSync(join(home, DATABASE.backup))) throw new Error(`${home} is a backup. Set TORPOR_HOME to a new folder.`);
  const named = filesNamedBy(database);
  using _lock = await claim(home, databaseId);
  const copied = await copyFiles(join(backup, "blobs"), home, named);
  await copyKeys(backup, home);
  // What is left of a lost database must not be applied to this one.
  for (const suffix of ["-wal", "-shm"]) rmSync(join(home, DATABASE.home + suffix), { force: true });
  await publish(join(home, DATABASE.home), async (draft) => {
    await copyFile(database, draft);
    await chmod(draft, 0o600);
    // The daemon finds these suspended at their last save. One that has none of its own comes up as if its VM had died.
    withDatabase(draft, {}, (db) =>
      db.exec("update sandboxes set vmId = null where status = 'RUNNING' and savedAt > createdAt"),
    );
  });
  return copied;
}
