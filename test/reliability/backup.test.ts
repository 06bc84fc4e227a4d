import { randomBytes } from "node:crypto";
import { cpSync, existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { crc32 } from "node:zlib";
import Database from "better-sqlite3";
import { beforeEach, expect, onTestFinished, test } from "vitest";
import { blobsOf, filesOnly } from "../../src/engine/state.ts";
import { newId } from "../../src/schema/ids.ts";
import { runAsRoot } from "../../src/setup/apt.ts";
import { MIB } from "../support/checks.ts";
import { start } from "../support/cli.ts";
import { CLI } from "../support/daemon.ts";

// These homes have only what a backup reads, so that each copy is quick. test/travel.test.ts copies a real one.
let [root, home, backup, restored] = ["", "", "", ""];

beforeEach(() => {
  root = mkdtempSync(join(tmpdir(), "torpor-test-"));
  [home, backup, restored] = ["home", "backup", "restored"].map((name) => join(root, name));
  for (const name of ["blobs", "tmp"]) mkdirSync(join(home, name), { recursive: true });
  for (const name of ["database-id", "api-key"]) writeFileSync(join(home, name), `${name}\n`);
  onTestFinished(() => rmSync(root, { recursive: true }));
});

/** Puts a state of two new files in place of the home's last one, and gives their contents. */
function save(bytes = 1000) {
  const contents = [randomBytes(bytes), randomBytes(bytes)];
  const layers = contents.map((content) => {
    const id = newId("blb");
    writeFileSync(join(home, "blobs", id), content);
    return { id, size: bytes, bytes, crc: crc32(content) };
  });
  const db = new Database(join(home, "torpor.db"));
  db.exec("create table if not exists sandboxes (id, status, vmId, savedAt, createdAt)");
  db.exec("drop table if exists states; create table states (manifest)");
  db.prepare("insert into states values (?)").run(JSON.stringify(filesOnly([{ sizeGiB: 1, layers }])));
  db.close();
  return contents.map((content) => crc32(content));
}

/** The checksums of the files that a folder's database names, or undefined if it has none. */
function heldBy(folder: string) {
  const path = ["backup.db", "torpor.db"].map((name) => join(folder, name)).find((each) => existsSync(each));
  if (!path) return undefined;
  const db = new Database(path, { readonly: true });
  const state = JSON.parse(db.prepare("select manifest from states").pluck().get());
  db.close();
  expect(readFileSync(join(folder, "api-key"), "utf8")).toBe("api-key\n");
  return blobsOf(state).map(({ id }) => crc32(readFileSync(join(folder, "blobs", id))));
}

const torpor = (args, env = {}) => start(process.execPath, [CLI, ...args], env).done;
const backingUp = (to = backup) => ["backup", to, "--home", home];
const restoring = (to = restored) => ["restore", backup, "--home", to];

async function expectToFinish(args, folder: string, wanted) {
  expect(await torpor(args)).toMatchObject({ code: 0, stderr: "" });
  expect([heldBy(folder), readdirSync(join(folder, "blobs")).length]).toEqual([wanted, wanted.length]);
  expect([home, folder].flatMap((each) => readdirSync(join(each, "tmp")))).toEqual([]);
}

/** Kills the command just before a step, as preload.mjs names it. */
async function kill(args, at: string) {
  const plan = join(root, "plan");
  writeFileSync(plan, JSON.stringify({ fault: "daemon", at }));
  await torpor(args, { NODE_OPTIONS: `--import=${new URL("support/preload.mjs", import.meta.url)}`, FAULT_PLAN: plan });
  expect(readFileSync(`${plan}.trace`, "utf8")).toMatch(/FAULT\n$/);
}

/** A folder on a disk of 1 MiB, and a function that makes that larger. Mounting it takes root or sudo. */
async function smallDisk() {
  const disk = join(root, "disk");
  mkdirSync(disk);
  await runAsRoot(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]);
  onTestFinished(() => runAsRoot(["umount", disk]).then(() => {}));
  return [join(disk, "folder"), () => runAsRoot(["mount", "-o", "remount,size=8m", disk])] as const;
}

// The renames are of the folder's id, a key, the database to its draft, and that to its name.
test("a first backup that is killed as it begins is finished by the next", async () => {
  const wanted = save();
  await kill(backingUp(), "rename");
  await expectToFinish(backingUp(), backup, wanted);
});

test("a backup that is killed holds the old moment or the new, and the next one clears up", async () => {
  const old = save();
  await expectToFinish(backingUp(), backup, old);
  const wanted = save();
  for (const [at, held] of [
    ["renameSync 2", old],
    ["rename 4", old],
    ["sync 6", wanted],
  ]) {
    await kill(backingUp(), at);
    expect(heldBy(backup), at).toEqual(held);
  }
  await expectToFinish(backingUp(), backup, save());
});

test("a restore that is killed leaves no database, and is finished by the next", async () => {
  const wanted = save();
  await expectToFinish(backingUp(), backup, wanted);
  for (const at of ["rename", "renameSync 2", "rename 3"]) {
    await kill(restoring(), at);
    expect(heldBy(restored), at).toBeUndefined();
  }
  await expectToFinish(restoring(), restored, wanted);
});

test("a backup that fills its disk says so and keeps the last one, and a restore likewise leaves no database", async () => {
  const [folder, grow] = await smallDisk();
  const full = { code: 1, stderr: expect.stringMatching(/no space/i) };
  const old = save();
  await expectToFinish(backingUp(folder), folder, old);
  const wanted = save(0.75 * MIB);
  expect(await torpor(backingUp(folder))).toMatchObject(full);
  expect(heldBy(folder)).toEqual(old);

  await expectToFinish(backingUp(), backup, wanted);
  expect(await torpor(restoring(`${folder}2`))).toMatchObject(full);
  expect(heldBy(`${folder}2`)).toBeUndefined();
  await grow();
  await expectToFinish(backingUp(folder), folder, wanted);
  await expectToFinish(restoring(`${folder}2`), `${folder}2`, wanted);
});

test("a backup that was copied by a tool that keeps no times is restored", async () => {
  const wanted = save();
  await expectToFinish(backingUp(`${backup}0`), `${backup}0`, wanted);
  cpSync(`${backup}0`, backup, { recursive: true });
  await expectToFinish(restoring(), restored, wanted);
});
