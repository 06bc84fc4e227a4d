import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { MIB } from "../schema/units.ts";
import { openSqlite } from "./sqlite.ts";
import { putValue } from "./store.ts";

test("a large database is checked after it is opened, and one that failed is checked first until it is put back", async () => {
  const dir = mkdtempSync(join(tmpdir(), "torpor-check-"));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  const [path, { signal }] = [join(dir, "torpor.db"), new AbortController()];
  const first = await openSqlite(path);
  await first.write(async (tx) => {
    await putValue(tx, "filler", "x".repeat(17 * MIB));
    const ref = { holder: "holder", blobId: "wanted", owner: "owner", accountId: null, bytes: 1 };
    await tx.insertInto("blobRefs").values(ref).execute();
  });
  await first.close();
  const intact = await openSqlite(path);
  expect(intact.isChecked).toBe(false);
  await intact.requireIntact(signal).finally(intact.close);
  expect(intact.isChecked).toBe(true);

  const good = readFileSync(path);
  const bytes = Buffer.from(good);
  bytes.write("W", bytes.lastIndexOf("wantedownerholder"));
  writeFileSync(path, bytes);
  const damaged = await openSqlite(path);
  await expect(damaged.requireIntact(signal).finally(damaged.close)).rejects.toThrow("blobRefsByBlob");
  expect(damaged.isChecked).toBe(false);
  await expect(openSqlite(path)).rejects.toThrow("cannot be read");

  writeFileSync(path, good);
  for (const checkedFirst of [true, false]) {
    const restored = await openSqlite(path);
    await restored.close();
    expect(restored.isChecked).toBe(checkedFirst);
  }
});
