import { once } from "node:events";
import { connect, createServer } from "node:net";
import { afterAll, beforeAll, expect, test } from "vitest";
import { openPostgres } from "../src/store/postgres.ts";
import { putValue, readValue } from "../src/store/store.ts";
import { Postgres } from "./support/servers.ts";

const postgres = new Postgres("127.0.0.1");
let store;
/** Is given the next commit, instead of the database. */
let intercept;
/** The name of the prepared statement, which is all that is sent after its first use. */
let commit;

const relay = createServer((near) => {
  const far = connect(postgres.port, "127.0.0.1").on("error", () => near.destroy());
  far
    .pipe(near)
    .on("error", () => {})
    .on("close", () => far.end());
  near.on("data", (bytes) => {
    commit ??= /(s\d+\0)commit\0/.exec(bytes)?.[1];
    if (!intercept || !bytes.includes(commit)) return far.write(bytes);
    far.unpipe(near).resume();
    intercept(() => far.write(bytes)).then(() => near.destroy());
    intercept = undefined;
  });
});

beforeAll(async () => {
  await Promise.all([postgres.start(), once(relay.listen(0, "127.0.0.1"), "listening")]);
  store = await openPostgres(
    `postgres://torpor@127.0.0.1:${relay.address().port}/postgres`,
    new AbortController().signal,
  );
  const sizes = { memoryMiB: 0, freeMemoryMiB: 0, freeDiskBytes: 0, room: 0, seenAt: 0 };
  const node = { id: "node", epoch: 1, status: "READY", arch: "x64", accel: "tcg", processor: "", ...sizes };
  await store.write((tx) => tx.insertInto("nodes").values(node).execute());
  store.fence(node);
});
afterAll(async () => {
  await store.close();
  relay.close();
  await postgres.destroy();
});

/** Gives how often the work ran, and what is stored after it. */
async function increment(key: string) {
  let runs = 0;
  await store.write(async (tx) => {
    runs++;
    await putValue(tx, key, `${Number((await readValue(tx, key)) ?? 0) + 1}`);
  });
  expect(intercept, "the commit was intercepted").toBeUndefined();
  return [runs, await readValue(store.db, key)];
}

test("a commit whose answer is lost is not repeated", async () => {
  intercept = async (pass) => pass();
  expect(await increment("answer lost")).toEqual([1, "1"]);
});

test("a commit that a crash loses is repeated, though its transaction's id has gone to another", async () => {
  intercept = async () => {
    await postgres.stop();
    await postgres.start();
    for (let i = 0; i < 3; i++) await postgres.query("postgres", "select pg_current_xact_id()");
  };
  expect(await increment("crashed")).toEqual([2, "1"]);
});
