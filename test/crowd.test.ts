import { expect, test } from "vitest";
import { fillMemory, idsOf, MANY_ROUNDS, startMemory } from "./support/checks.ts";
import { useDaemon } from "./support/suite.ts";

const daemon = useDaemon();

test("100 forks at once all answer, and share the parent's memory", MANY_ROUNDS, async () => {
  const parent = await daemon.create({ labels: { crowd: "" } });
  const memory = await startMemory(daemon, parent);
  const filled = await fillMemory(daemon, parent, 8);
  await memory("parent");
  const forks = (await daemon.post(`sandboxes/${parent}/fork`, { count: 100 })).items.map(({ id }) => id);
  expect(await idsOf(daemon, "sandboxes?label=crowd&status=running&limit=1000")).toHaveLength(101);
  const idInside = async (id) => JSON.parse(await daemon.read(id, "/run/torpor/identity")).id;
  expect(await Promise.all(forks.map(idInside))).toEqual(forks);
  expect([await memory("fork", forks[0]), await daemon.sh(forks[99], filled.check)]).toEqual([
    "parent fork",
    filled.sum,
  ]);
  const memories = forks.map((id) => daemon.stateOf(id).memory);
  expect(new Set(memories.map(({ base }) => base.id)).size).toBe(1);
  expect(memories[0].delta.size).toBeLessThan(2 ** 20);
});
