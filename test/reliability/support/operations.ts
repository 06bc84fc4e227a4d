/** Each lifecycle operation, with what must hold however it was interrupted. */
import { randomUUID } from "node:crypto";
import { expect } from "vitest";
import { filesToMerge } from "../../../src/engine/plan.ts";
import { until } from "../../support/api.ts";

const MANY_WRITES = "yes | head -c 20M > bulk; sync";

async function labelled(daemon, trial: string) {
  return (await daemon.get(`sandboxes?label=trial=${trial}`)).items;
}

function expectAllOrNone(items: unknown[], all: number, acknowledged: boolean) {
  expect(acknowledged ? [all] : [0, all]).toContain(items.length);
}

function snapshotAfter(command?: string) {
  return async ({ daemon, witness }) => {
    if (command) await daemon.sh(witness.id, command);
    return {
      act: () => daemon.post(`sandboxes/${witness.id}/snapshots`),
      async copies(acknowledged) {
        const { items } = await daemon.get(`snapshots?sourceSandboxId=${witness.id}`);
        expectAllOrNone(items, 1, acknowledged);
        const ids = await Promise.all(items.map(({ id }) => daemon.create({ snapshotId: id })));
        for (const { id } of items) await daemon.delete(`snapshots/${id}`);
        return ids.map((id) => witness.copy(id));
      },
    };
  };
}

/** Compaction follows a pause, and has ended when the state is `compact`. */
function compactionAfter(prepare, compact) {
  return async ({ daemon, witness }) => {
    const check = await prepare(daemon, witness);
    const settled = () => daemon.faulted() || compact(daemon.stateOf(witness.id));
    return { act: () => daemon.pause(witness.id).then(() => until(settled)), becomes: "PAUSED", check };
  };
}

/**
 * Each prepares a running `witness` and gives:
 * - `act`, the operation;
 * - `becomes`, the status after it;
 * - `copies`, the witnesses of the sandboxes that it led to;
 * - `history`, the witness as it must now be, if the operation changes that;
 * - `check`, for what else its memory must hold.
 */
export const OPERATIONS = {
  async create({ daemon, origin }) {
    const trial = randomUUID();
    return {
      act: () => daemon.create({ snapshotId: origin.snapshotId, labels: { trial } }),
      async copies(acknowledged) {
        const made = await labelled(daemon, trial);
        expectAllOrNone(made, 1, acknowledged);
        return made.map(({ id }) => origin.witness.copy(id));
      },
    };
  },

  pause: ({ daemon, witness }) => ({ act: () => daemon.pause(witness.id), becomes: "PAUSED" }),

  async resume({ daemon, witness }) {
    await daemon.pause(witness.id);
    return { act: () => daemon.resume(witness.id), becomes: "RUNNING" };
  },

  snapshot: snapshotAfter(),
  "snapshot after many writes": snapshotAfter(MANY_WRITES),

  fork({ daemon, witness }) {
    const trial = randomUUID();
    return {
      act: () => daemon.post(`sandboxes/${witness.id}/fork`, { count: 2, labels: { trial } }),
      async copies(acknowledged) {
        const made = await labelled(daemon, trial);
        expectAllOrNone(made, 2, acknowledged);
        return made.map(({ id }) => witness.copy(id));
      },
    };
  },

  async rollback({ daemon, witness }) {
    const snapshot = await daemon.post(`sandboxes/${witness.id}/snapshots`);
    const then = witness.copy();
    await witness.check();
    await witness.sync();
    return {
      act: () => daemon.post(`sandboxes/${witness.id}/rollback`, { snapshotId: snapshot.id }),
      async history(acknowledged) {
        await daemon.delete(`snapshots/${snapshot.id}`);
        const happened = daemon.query("select 1 from events where sandboxId = ? and type like '%rolled%'", witness.id);
        expectAllOrNone(happened, 1, acknowledged);
        return happened.length ? then : witness;
      },
    };
  },

  "disk compaction": compactionAfter(
    async (daemon, witness) => {
      const nextSaveMerges = ({ layers }) => filesToMerge([...layers, layers.at(-1)]).length > 0;
      while (!nextSaveMerges(daemon.stateOf(witness.id).disks[0])) {
        await daemon.pause(witness.id);
        await daemon.resume(witness.id);
        await witness.check();
      }
    },
    ({ disks }) => filesToMerge(disks[0].layers).length === 0,
  ),

  "memory compaction": compactionAfter(
    async (daemon, { id }) => {
      const sum = await daemon.sh(id, "yes $RANDOM | head -c 68M > /dev/shm/bulk; cksum /dev/shm/bulk");
      return async () => expect(await daemon.sh(id, "cksum /dev/shm/bulk")).toBe(sum);
    },
    ({ memory }) => memory.delta.size < 2 ** 20,
  ),

  delete: ({ daemon, witness }) => ({ act: () => daemon.remove(witness.id), becomes: "TERMINATED" }),
};

/** These need a daemon that has no warm cache, and shrinks its sleepers soon. */
export const SHRINKING = {
  shrink: compactionAfter(
    async (daemon, { id }) => {
      const sum = await daemon.sh(id, "yes $RANDOM | head -c 12M | tee kept > gone; sync; rm gone; cksum kept");
      return async () => expect(await daemon.sh(id, "cksum kept")).toBe(sum);
    },
    ({ shrunk }) => shrunk,
  ),
};

async function exportOf(daemon, path: string) {
  const response = await daemon.fetch("GET", `${path}/export`);
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response.body;
}

/** Each moves a few hundred MiB. */
export const TRAVELLING = {
  export: ({ daemon, witness }) => ({
    act: async () => (await exportOf(daemon, `sandboxes/${witness.id}`)).pipeTo(new WritableStream()),
  }),

  import({ daemon, origin }) {
    const name = `imported-${randomUUID()}`;
    return {
      act: async () => daemon.post(`imports?name=${name}`, await exportOf(daemon, `snapshots/${origin.snapshotId}`)),
      async copies(acknowledged) {
        const made = (await daemon.get("sandboxes")).items.filter((sandbox) => sandbox.name === name);
        expectAllOrNone(made, 1, acknowledged);
        return made.map(({ id }) => origin.witness.copy(id));
      },
    };
  },
};
