/** A large database is checked while the daemon already serves. */
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { MIB } from "../../src/schema/units.ts";
import { putValue } from "../../src/store/store.ts";
import { until } from "../support/api.ts";
import { MemoryDaemon } from "../support/memory-daemon.ts";

/** A stopped daemon with one sleeper, and a VM and a file that its database does not name. */
async function withLeftovers() {
  const daemon = await new MemoryDaemon().start();
  onTestFinished(() => daemon.destroy());
  const id = await daemon.create();
  const vm = daemon.vm(id);
  await daemon.pause(id);
  await daemon.daemon.parts.store.write((tx) => putValue(tx, "filler", "x".repeat(17 * MIB)));
  await daemon.stop();
  daemon.engine.vms.set(vm.id, vm);
  writeFileSync(join(daemon.home, "blobs", "blbleftover"), "");
  return { daemon, id, files: () => readdirSync(join(daemon.home, "blobs")) };
}

test("leftovers are removed once it has passed", async () => {
  const { daemon, files } = await withLeftovers();
  await daemon.start();
  expect(daemon.engine.vms.size).toBe(1);
  await until(() => daemon.engine.vms.size === 0 && !files().includes("blbleftover"));
});

test("if it fails, no file or VM is removed, and the daemon stops and does not start again", async () => {
  const { daemon, id, files } = await withLeftovers();
  const [path, before] = [join(daemon.home, "torpor.db"), files()];
  const [{ blobId }] = daemon.query("select blobId from blobRefs where holder = ? and accountId is not null", id);
  const bytes = readFileSync(path);
  // One index entry only, so that the table still names the file and a search for it finds nothing.
  bytes[bytes.lastIndexOf(blobId + id + id) + 4] ^= 1;
  writeFileSync(path, bytes);

  await daemon.start();
  await daemon.daemon.parts.states.collector.sweep();
  await daemon.daemon.gaveUp;
  daemon.daemon = undefined;
  await expect(daemon.start()).rejects.toThrow("torpor.db cannot be read");
  expect(files()).toEqual(expect.arrayContaining(before));
  expect(daemon.engine.vms.size).toBe(1);
});
