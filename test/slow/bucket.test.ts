import { rmSync } from "node:fs";
import { CreateBucketCommand, ListObjectsV2Command } from "@aws-sdk/client-s3";
import { afterAll, beforeAll, expect, test, vi } from "vitest";
import { whollyCopied } from "../../src/blobs/copies.ts";
import { ownBlobs } from "../../src/engine/state.ts";
import { until } from "../support/api.ts";
import { range } from "../support/checks.ts";
import { ClockedDaemon } from "../support/clocked.ts";
import { S3 } from "../support/servers.ts";

const s3 = new S3("127.0.0.1");
const daemon = new ClockedDaemon();
beforeAll(async () => {
  await s3.start();
  // The S3 client reads its keys from this process's variables, and without them would ask a cloud's metadata service.
  for (const [name, value] of Object.entries({ ...s3.env, AWS_EC2_METADATA_DISABLED: "true" })) vi.stubEnv(name, value);
  await daemon.start(s3.env);
});
afterAll(() => Promise.all([daemon.destroy(), s3.destroy()]));

test("layers that are wholly in S3 are merged once for a volume and its writer, and stay wholly in S3", async () => {
  await daemon.post("volumes", { name: "data", sizeGiB: 1 });
  const id = await daemon.create({ volumes: [{ name: "data", path: "/data" }] });
  const isReplicated = async () => (await daemon.sandbox(id)).replicated;
  const layers = () => daemon.stateOf(id).disks[1].layers.filter(({ shared }) => !shared);
  const { states } = daemon.daemon.parts;
  const [rewrite, stayedReplicated] = [states.rewrite.bind(states), []];
  // Each merge is held back until what it replaces has been copied.
  const merges = vi.spyOn(states, "rewrite").mockImplementation(async (...args) => {
    await until(isReplicated, 180_000);
    await rewrite(...args);
    stayedReplicated.push(await isReplicated());
  });
  for (const round of range(4 - layers().length)) {
    await daemon.resume(id);
    await daemon.write(id, "/data/file", `${round}`);
    await daemon.pause(id);
  }
  await until(() => layers().length === 1 && stayedReplicated.length === merges.mock.calls.length, 200_000);
  const merged = merges.mock.calls.map(([topLayer]) => topLayer);
  expect([merged, stayedReplicated]).toEqual([[...new Set(merged)], merged.map(() => true)]);
  merges.mockRestore();
  await daemon.remove(id);
  await daemon.delete("volumes/data");
});

test("a sleeper that is wholly in S3 stays so as it is shrunk, and wakes from there", async () => {
  const id = await daemon.create();
  const sum = await daemon.sh(id, "yes $RANDOM | head -c 6M | tee kept > gone; sync; rm gone; cksum kept");
  const { storedBytes } = await daemon.pause(id);
  const isReplicated = async () => (await daemon.sandbox(id)).replicated;
  await until(isReplicated, 180_000);
  const { states, engine, sandboxes } = daemon.daemon.parts;
  await engine.cache.drop(id);
  const replace = states.replace.bind(states);
  const stayedCopied = [];
  const swaps = vi.spyOn(states, "replace").mockImplementation(async (tx, holder, state) => {
    await replace(tx, holder, state);
    stayedCopied.push((await whollyCopied(tx, [holder])).has(holder));
  });
  await daemon.pass(31_000);
  await until(() => sandboxes.shrinker.work().then(() => daemon.stateOf(id).shrunk), 180_000);
  swaps.mockRestore();
  expect(new Set(stayedCopied)).toEqual(new Set([true]));
  // The replica keeps the old files until it has followed.
  await until(async () => (await daemon.sandbox(id)).storedBytes < storedBytes / 2, 60_000);

  const { path, ...state } = daemon.stateOf(id);
  for (const blob of ownBlobs(state)) rmSync(path(blob));
  await daemon.resume(id);
  expect(await daemon.sh(id, "cksum kept")).toBe(sum);
  await daemon.remove(id);
});

test("a daemon that is given another bucket copies its saved state there, and trusts no copy in the old one", async () => {
  const id = await daemon.create();
  await daemon.pause(id);
  await until(async () => (await daemon.sandbox(id)).replicated, 180_000);

  await s3.send(new CreateBucketCommand({ Bucket: "other" }));
  await daemon.restart("SIGTERM", { TORPOR_S3_URL: s3.env.TORPOR_S3_URL.replace(/torpor$/, "other") });
  const { memory, disks } = daemon.stateOf(id);
  const files = [memory.base, memory.delta, ...disks[0].layers].map((file) => file.id);
  async function missing() {
    const { Contents = [] } = await s3.send(new ListObjectsV2Command({ Bucket: "other" }));
    return files.filter((file) => !Contents.some(({ Key }) => Key.startsWith(file)));
  }
  await expect.poll(missing, { timeout: 120_000, interval: 250 }).toEqual([]);
});
