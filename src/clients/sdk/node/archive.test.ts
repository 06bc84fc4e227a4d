import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { linkSync, mkdirSync, mkdtempSync, rmSync, statSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import { expect, onTestFinished, test } from "vitest";
import { MIB } from "../../../schema/units.ts";
import { pack } from "./archive.ts";

function scratch() {
  const directory = mkdtempSync(join(tmpdir(), "torpor-archive-"));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  return directory;
}

test("tar unpacks small and large files, long names and links as they were, each after its directory", async () => {
  const [from, to] = [scratch(), scratch()];
  const deep = `a/${"é".repeat(100)}/b`;
  mkdirSync(join(from, deep), { recursive: true });
  for (const size of [0, 1, 511, 512, 513, MIB / 4, MIB, MIB + 1, 3 * MIB + 7]) {
    writeFileSync(join(from, deep, `${size}`), randomBytes(size));
  }
  linkSync(join(from, deep, "513"), join(from, "second name"));
  symlinkSync(`${deep}/1`, join(from, "link"));
  const input = await buffer(pack(from, [], () => expect.unreachable()));
  const names = `${execFileSync("tar", ["-xv", "--quoting-style=literal", "--warning=none", "-C", to], { input })}`
    .trim()
    .split("\n");
  expect(`${execFileSync("diff", ["-r", "--no-dereference", from, to])}`).toBe("");
  expect(statSync(join(to, "second name")).nlink).toBe(1);
  const depths = names.map((name) => name.replace(/\/$/, "").split("/").length);
  expect(depths).toEqual(depths.toSorted());
});

test("a file that goes while its directory is packed fails the archive", async () => {
  const from = scratch();
  for (const name of ["a", "b"]) writeFileSync(join(from, name), Buffer.alloc(MIB));
  const archive = pack(from, [], () => {});
  await archive.next();
  rmSync(join(from, "b"));
  await expect(buffer(archive)).rejects.toThrow(/ENOENT.*b'/);
});
