import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, test } from "vitest";
import { audit } from "../test/reliability/support/audit.ts";
import { Witness } from "../test/reliability/support/witness.ts";
import { useDaemon } from "../test/support/suite.ts";

const KILLS = Number(process.env.SOAK_KILLS ?? 500);
const KILLS_PER_AUDIT = 25;
const CLIENTS = 3;
const MAX_LIFE_MS = 900;

const daemon = useDaemon({ TORPOR_LOG_LEVEL: "error" });
const tally = {};
let up = Promise.resolve();

function count(what: string) {
  tally[what] = (tally[what] ?? 0) + 1;
}

/** Whether it was acknowledged. Any answer but success fails the test; only a lost connection does not. */
async function attempt(work) {
  await up;
  try {
    await work();
    return true;
  } catch (error) {
    if (!(error instanceof TypeError && error.cause) && !(error instanceof SyntaxError)) throw error;
    count("cut off");
    return false;
  }
}

/** For what is harmless to repeat. */
async function insist(work) {
  let result = null;
  while (!(await attempt(async () => (result = await work()))));
  return result;
}

/** Makes `count` sandboxes or none, checks each, and carries on with one of them. */
async function replace(witness: Witness, count: number, make) {
  const trial = randomUUID();
  const acknowledged = await attempt(() => make({ trial }));
  const { items } = await insist(() => daemon.get(`sandboxes?label=trial=${trial}`));
  expect(acknowledged ? [count] : [0, count]).toContain(items.length);
  const all = [witness, ...items.map(({ id }) => witness.copy(id))];
  for (const extra of all.slice(0, -1)) {
    await insist(() => extra.check());
    await insist(() => daemon.remove(extra.id));
  }
  return all.at(-1);
}

async function withSnapshot(witness: Witness, use) {
  let snapshot = null;
  const acknowledged = await attempt(async () => (snapshot = await daemon.post(`sandboxes/${witness.id}/snapshots`)));
  const next = acknowledged ? await use(snapshot.id) : witness;
  const list = async () => (await daemon.get(`snapshots?sourceSandboxId=${witness.id}`)).items;
  await insist(async () => Promise.all((await list()).map(({ id }) => daemon.delete(`snapshots/${id}`))));
  return next;
}

const MOVES = {
  async cycle(witness) {
    if (await attempt(() => daemon.pause(witness.id))) {
      expect(await insist(() => daemon.sandbox(witness.id))).toMatchObject({ status: "PAUSED" });
    }
    await insist(() => daemon.resume(witness.id));
  },
  async suspend({ id }) {
    await insist(() => daemon.patch(`sandboxes/${id}`, { autoSuspendSecs: 0.05 }));
    await insist(() => daemon.reaches(id, "PAUSED"));
    await insist(() => daemon.patch(`sandboxes/${id}`, { autoSuspendSecs: 0 }));
  },
  write: async ({ id }) => void (await attempt(() => daemon.write(id, "bulk", Buffer.alloc(2 ** 20, 1)))),
  read: (witness) => insist(() => witness.checkDisk()),
  fork: (witness) => replace(witness, 2, (labels) => daemon.post(`sandboxes/${witness.id}/fork`, { count: 2, labels })),
  create: (witness) =>
    withSnapshot(witness, (snapshotId) => replace(witness, 1, (labels) => daemon.create({ snapshotId, labels }))),
  rollback: (witness) =>
    withSnapshot(witness, async (snapshotId) => {
      const then = witness.copy();
      await insist(() => witness.check());
      await insist(() => daemon.post(`sandboxes/${witness.id}/rollback`, { snapshotId }));
      return then;
    }),
};
const CHOICES = [...Object.keys(MOVES), "cycle", "cycle", "cycle"];

async function client(witness: Witness, done: AbortSignal) {
  while (!done.aborted) {
    const move = CHOICES[Math.floor(Math.random() * CHOICES.length)];
    witness = (await MOVES[move](witness)) ?? witness;
    await insist(() => witness.check());
    count(move);
  }
  return witness;
}

/** One time in ten the next daemon is killed too, while it starts. */
async function crash() {
  await daemon.stop("SIGKILL");
  if (Math.random() < 0.1) {
    const starting = daemon.start().catch(() => {});
    await sleep(300 + Math.random() * MAX_LIFE_MS);
    await daemon.stop("SIGKILL");
    await starting;
    count("killed while starting");
  }
  await daemon.start();
}

test(`${KILLS} kills of the daemon at random, under mixed load`, async () => {
  let witnesses = await Promise.all(Array.from({ length: CLIENTS }, () => Witness.start(daemon)));
  for (let kills = 0; kills < KILLS; ) {
    const done = new AbortController();
    const clients = Promise.all(witnesses.map((witness) => client(witness, done.signal)));
    for (const last = Math.min(kills + KILLS_PER_AUDIT, KILLS); kills < last; kills++) {
      await Promise.race([clients, sleep(Math.random() * MAX_LIFE_MS)]);
      up = crash();
      await up;
    }
    done.abort();
    witnesses = await clients;
    await audit(daemon);
    expect((await daemon.get("sandboxes")).items).toHaveLength(CLIENTS);
    console.log(`${kills} kills: ${JSON.stringify(tally)}`);
  }
  expect(daemon.log).toEqual([]);
});
