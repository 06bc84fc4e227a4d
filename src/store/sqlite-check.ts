/** Files and VMs that the database does not name get deleted, so a damaged index must not be believed. */
import { existsSync, rmSync, statSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import Database from "better-sqlite3";
import { run } from "../host/programs.ts";
import { MIB } from "../schema/units.ts";

const CHECKS = ["blobRefs", "states", "sandboxes"].map((table) => `integrity_check("${table}")`);

/** A smaller database is checked in less time than another process takes to start. */
const LARGE_BYTES = 16 * MIB;

const APART = `
const [driver, path, ...checks] = process.argv.slice(1);
const sqlite = new (require(driver))(path, { readonly: true });
console.log(JSON.stringify(checks.map((check) => sqlite.pragma(check, { simple: true }))));`;

/** This file is there from a check that failed until one that passes. */
const suspicionOf = (path: string): string => `${path}-suspect`;

function requireOk(verdicts: unknown[]): void {
  const fault = verdicts.find((verdict) => verdict !== "ok");
  if (fault) throw new Database.SqliteError(`${fault}`, "SQLITE_CORRUPT");
}

export function mayCheckLater(path: string): boolean {
  return statSync(path).size >= LARGE_BYTES && !existsSync(suspicionOf(path));
}

export function checkNow(sqlite: Database.Database): void {
  requireOk(CHECKS.map((check) => sqlite.pragma(check, { simple: true })));
  rmSync(suspicionOf(sqlite.name), { force: true });
}

/** It takes seconds for 100,000 sandboxes, which this leaves to another process. */
export async function checkApart(path: string, signal: AbortSignal): Promise<void> {
  const driver = createRequire(import.meta.url).resolve("better-sqlite3");
  try {
    requireOk(JSON.parse(String(await run(process.execPath, ["-e", APART, driver, path, ...CHECKS], { signal }))));
  } catch (error) {
    if (!signal.aborted) writeFileSync(suspicionOf(path), "");
    throw error;
  }
}
