/** What `torpor bench` measures. Each case gives rows, with Torpor timed through its HTTP API. */

import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import type { Sandbox, Torpor } from "../../src/clients/sdk/index.ts";
import { Process } from "../../src/engine/qemu/processes.ts";
import { MIB } from "../../src/schema/units.ts";
import { floors } from "./floors.ts";
import {
  type Bench,
  type Cycles,
  cycle,
  fewer,
  freshenFreeMemory,
  type Routine,
  type Row,
  sampled,
  type Timing,
  timed,
} from "./measure.ts";
import { Ordinary } from "./ordinary.ts";
import { shrunk, sleepers, steps, turns } from "./stored.ts";
import { askHolder, type Subject, startHolding } from "./subject.ts";
import { creates, wakes } from "./wakes.ts";

const CROWD = 50;

function timingRow(name: string, torpor: Timing, cold?: Timing, ordinary?: Timing): Row {
  return {
    name,
    unit: "ms",
    torpor: torpor.median,
    torporP99: torpor.p99,
    cold: cold?.median,
    ordinary: ordinary?.median,
  };
}

export function cycleRows(name: string, [warm, cold, ordinary]: Cycles[]): Row[] {
  if (!warm) return [];
  const stored = (cycles?: Cycles): number | undefined => cycles && cycles.savedBytes / MIB;
  return [
    timingRow(`${name}: pause`, warm.pause, cold?.pause, ordinary?.pause),
    timingRow(`${name}: resume`, warm.resume, cold?.resume, ordinary?.resume),
    {
      name: `${name}: stored`,
      unit: "MiB",
      torpor: warm.savedBytes / MIB,
      cold: stored(cold),
      ordinary: stored(ordinary),
    },
  ];
}

export function subjectOf(sandbox: Sandbox): Subject {
  return {
    pause: () => sandbox.pause(),
    resume: () => sandbox.resume(),
    run: async (command) => (await sandbox.exec(command, { check: true })).stdout,
    savedBytes: async () => sandbox.storedBytes,
    [Symbol.asyncDispose]: () => sandbox[Symbol.asyncDispose](),
  };
}

/** Runs the routines in turn on one guest of each kind. */
async function compare(
  bench: Bench,
  memoryMiB: number,
  routines: Record<string, Routine>,
  prepare?: (subject: Subject) => Promise<void>,
): Promise<Row[]> {
  const results: Cycles[][] = Object.keys(routines).map(() => []);
  const inTorpor = (torpor: Torpor) => async (): Promise<Subject> => subjectOf(await torpor.create({ memoryMiB }));
  for (const start of [inTorpor(bench.torpor), inTorpor(bench.cold), () => Ordinary.boot(bench, memoryMiB)]) {
    await using subject = await start();
    await prepare?.(subject);
    for (const [i, routine] of Object.values(routines).entries()) results[i]?.push(await cycle(subject, routine));
  }
  return Object.keys(routines).flatMap((name, i) => cycleRows(name, results[i] ?? []));
}

function idle(bench: Bench): Promise<Row[]> {
  return compare(bench, 1024, { "1 GiB, otherwise idle": { runs: bench.runs } });
}

/** The memory is saved by one pause first, and must come back the same every time. */
export async function holdAndSave(subject: Subject): Promise<void> {
  await startHolding(subject);
  await cycle(subject, { runs: 1 });
}

function holding(bench: Bench): Promise<Row[]> {
  const sums = new Map<Subject, string>();
  const before = (action: "read" | "write") => async (subject: Subject) => {
    const sum = await askHolder(subject, "read");
    if (sum !== (sums.get(subject) ?? sum)) throw new Error("A guest's memory changed across a pause.");
    sums.set(subject, await askHolder(subject, action));
    if (action === "write") await freshenFreeMemory(bench.scratch);
  };
  const runs = fewer(bench);
  const routines = {
    "Holding 512 MiB": { runs },
    "Holding 512 MiB, all read": { runs, before: before("read") },
    "512 MiB freshly written": { runs, before: before("write") },
  };
  return compare(bench, 1024, routines, holdAndSave);
}

function freed(bench: Bench): Promise<Row[]> {
  const before = async (subject: Subject): Promise<void> => {
    await subject.run(`python3 -c 'b"x" * (512 << 20)'`);
    await freshenFreeMemory(bench.scratch);
  };
  return compare(bench, 1024, { "512 MiB used and freed": { runs: fewer(bench), before } });
}

function large(bench: Bench): Promise<Row[]> {
  return compare(bench, 8192, { "Idle 8 GiB": { runs: fewer(bench) } });
}

async function copies({ torpor, runs }: Bench): Promise<Row[]> {
  const timeThenDelete = (make: () => Promise<AsyncDisposable>, before?: () => Promise<unknown>): Promise<Timing> =>
    sampled(runs, async () => {
      await before?.();
      let made: AsyncDisposable | undefined;
      const ms = await timed(async () => {
        made = await make();
      });
      await made?.[Symbol.asyncDispose]();
      return ms;
    });
  const rows = [timingRow("Create", await timeThenDelete(() => torpor.create()))];
  await using source = await torpor.create();
  const snapshot = async (): Promise<AsyncDisposable> => {
    const { id } = await source.snapshot();
    return { [Symbol.asyncDispose]: () => torpor.snapshots.delete(id) };
  };
  rows.push(timingRow("Snapshot of an idle guest", await timeThenDelete(snapshot)));
  const fork = async (): Promise<Sandbox> => (await source.fork())[0];
  const saveAgain = (): Promise<unknown> =>
    source
      .resume()
      .then(() => sleep(100))
      .then(() => source.pause());
  return [
    ...rows,
    timingRow("One fork of a running guest", await timeThenDelete(fork)),
    timingRow("The first fork of a paused guest", await timeThenDelete(fork, saveAgain)),
    timingRow("Forks of it one after another", await timeThenDelete(fork)),
  ];
}

/** Shared pages count once in all, split between those that map them. */
function proportionalMiB(pids: number[]): number {
  const kib = (pid: number): number =>
    Number(/^Pss:\s+(\d+)/m.exec(readFileSync(`/proc/${pid}/smaps_rollup`, "utf8"))?.[1]);
  return pids.reduce((sum, pid) => sum + kib(pid), 0) / 1024;
}

async function crowd(bench: Bench): Promise<Row[]> {
  await using source = await bench.cold.create();
  await source.pause();
  let forks: Sandbox[] = [];
  const forking = await timed(async () => {
    forks = await source.fork({ count: CROWD });
  });
  await sleep(2000);
  const forkedMiB = proportionalMiB(bench.vmPids(bench.cold));
  for (const fork of forks) await fork.pause();
  const waking = await timed(() => Promise.all(forks.map((fork) => fork.resume())), 2000);
  for (const fork of forks) await fork.delete();

  await using booted = await Ordinary.boot(bench, 1024);
  // What a second boot would share with this one is QEMU's own code, which is left out.
  const bootedMiB = (CROWD * new Process(booted.live.qemu.pid ?? 0).privateBytes()) / MIB;
  await booted.pause();
  const restored = Array.from({ length: CROWD }, () => booted.copy());
  const restoring = await timed(() => Promise.all(restored.map((copy) => copy.resume())));
  for (const copy of restored) await copy[Symbol.asyncDispose]();
  return [
    { name: `${CROWD} forks at once, for each`, unit: "ms", torpor: forking / CROWD },
    {
      name: `${CROWD} forks: memory, beside ${CROWD} times one boot`,
      unit: "MiB",
      torpor: forkedMiB,
      ordinary: bootedMiB,
    },
    { name: `${CROWD} cold wakes at once, for each`, unit: "ms", torpor: waking / CROWD, ordinary: restoring / CROWD },
  ];
}

async function resting(bench: Bench): Promise<Row[]> {
  await using _sandbox = await bench.cold.create();
  await sleep(5000);
  // The others are spares, which have run no guest.
  const [qemu] = bench
    .vmPids(bench.cold)
    .map((pid) => new Process(pid))
    .sort((a, b) => b.privateBytes() - a.privateBytes());
  if (!qemu) throw new Error("The sandbox has no process.");
  const before = qemu.runnableMs();
  const waitedMs = await timed(() => sleep(20_000), 0);
  return [
    { name: "Running idle: share of a core", unit: "%", torpor: (100 * (qemu.runnableMs() - before)) / waitedMs },
    { name: "Running idle: private memory", unit: "MiB", torpor: qemu.privateBytes() / MIB },
  ];
}

export const CASES = {
  wakes,
  creates,
  idle,
  holding,
  floors,
  freed,
  large,
  copies,
  crowd,
  resting,
  sleepers,
  turns,
  steps,
  shrunk,
};
