/** What a user waits for: a command's result, from a sandbox that is running, asleep or yet to be created. */

import { mkdtempSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import type { Sandbox, Torpor } from "../../src/clients/sdk/index.ts";
import { Process } from "../../src/engine/qemu/processes.ts";
import { run } from "../../src/host/programs.ts";
import { type Bench, fewer, type Row, sampled, summarize, timed } from "./measure.ts";
import { Ordinary } from "./ordinary.ts";
import { FIRST_COMMAND, WORKLOADS, type Workload, WRITE_A_LINE } from "./workloads.ts";

const CROWD = 100;
/** Between creates that come one at a time. */
const CREATE_GAP_MS = 2000;

type Shell = (command: string) => Promise<unknown>;

function shellOf(sandbox: Sandbox): Shell {
  return (command) => sandbox.exec(command, { check: true });
}

/** Runs the work once or twice untimed, as an agent's earlier turns have, and then times `round` on it. */
async function median(
  runs: number,
  shell: Shell,
  { command }: Workload,
  round: () => Promise<number>,
): Promise<number> {
  for (let i = 0; i < 2; i++) await shell(command);
  return (await sampled(runs, round)).median;
}

export async function timeInPlace(runs: number, shell: Shell, workload: Workload): Promise<number> {
  await shell(workload.prepare);
  return median(runs, shell, workload, () => timed(() => shell(workload.command)));
}

/** The sandbox is left to fall asleep by itself, and the command wakes it. */
async function timeOnTorpor(
  torpor: Torpor,
  runs: number,
  workload: Workload,
): Promise<[running: number, asleep: number]> {
  await using sandbox = await torpor.create();
  const shell = shellOf(sandbox);
  const running = await timeInPlace(runs, shell, workload);
  const asleep = await median(runs, shell, workload, async () => {
    await sandbox.update({ autoSuspendSecs: 0.1 });
    while ((await sandbox.refresh()).status !== "PAUSED") await sleep(50);
    await sandbox.update({ autoSuspendSecs: 0 });
    return timed(() => shell(workload.command));
  });
  return [running, asleep];
}

async function timeOnOrdinary(bench: Bench, runs: number, workload: Workload): Promise<number> {
  await using vm = await Ordinary.boot(bench, 1024);
  const shell: Shell = (command) => vm.run(command);
  await shell(workload.prepare);
  return await median(runs, shell, workload, () =>
    vm.pause().then(() => timed(() => vm.resume().then(() => shell(workload.command)))),
  );
}

async function timeOnHost({ scratch }: Bench, runs: number, workload: Workload): Promise<number> {
  const options = { cwd: mkdtempSync(join(scratch, "host-")), env: { PATH: `/usr/bin:${process.env.PATH}` } };
  const shell: Shell = (command) => run("bash", ["--norc", "-c", command], options);
  return timeInPlace(runs, shell, workload).finally(() => workload.finish && shell(workload.finish));
}

export async function wakes(bench: Bench): Promise<Row[]> {
  const runs = fewer(bench);
  const rows: Row[] = [];
  for (const [name, workload] of Object.entries(WORKLOADS)) {
    const [running, torpor] = await timeOnTorpor(bench.torpor, runs, workload);
    const [, cold] = await timeOnTorpor(bench.cold, runs, workload);
    const [ordinary, host] = [await timeOnOrdinary(bench, runs, workload), await timeOnHost(bench, runs, workload)];
    rows.push({ name: `Wake: ${name}`, unit: "ms", torpor, cold, ordinary, running, host });
  }
  return rows;
}

export async function creates(bench: Bench): Promise<Row[]> {
  const { torpor } = bench;
  await using other = await torpor.create();
  const running = await timeInPlace(bench.runs, shellOf(other), { prepare: "true", command: FIRST_COMMAND });
  const made: Sandbox[] = [];
  const createAndRun = async (): Promise<void> => {
    const sandbox = await torpor.create();
    made.push(sandbox);
    await shellOf(sandbox)(FIRST_COMMAND);
  };
  const apart = await sampled(fewer(bench), () => timed(createAndRun, CREATE_GAP_MS));
  const inARow = await sampled(fewer(bench), () => timed(createAndRun, 0));
  for (const sandbox of made.splice(0)) await sandbox.delete();

  const quiet = await timeInPlace(bench.runs, shellOf(other), { prepare: "true", command: WRITE_A_LINE });
  await sleep(CREATE_GAP_MS);
  const earlier = new Set(bench.vmPids(torpor));
  let isOver = false;
  const crowd = Promise.all(Array.from({ length: CROWD }, () => timed(createAndRun, 0))).finally(() => {
    isOver = true;
  });
  const meanwhile: number[] = [];
  while (!isOver) meanwhile.push(await timed(() => shellOf(other)(WRITE_A_LINE)));
  const each = await crowd;
  const crowdsVms = bench.vmPids(torpor).filter((pid) => !earlier.has(pid));
  const cpuMs = crowdsVms.reduce((sum, pid) => sum + new Process(pid).cpuMs(), 0);
  for (const sandbox of made) await sandbox.delete();
  return [
    { name: `Create and ${FIRST_COMMAND}, ${CREATE_GAP_MS / 1000} s apart`, unit: "ms", torpor: apart.median, running },
    { name: "The same, with no gap", unit: "ms", torpor: inARow.median, running },
    { name: `${CROWD} of them at once: median`, unit: "ms", torpor: summarize(each).median },
    { name: `${CROWD} of them at once: last`, unit: "ms", torpor: Math.max(...each) },
    { name: "Their QEMUs' processor time, shared among the cores", unit: "ms", torpor: cpuMs / availableParallelism() },
    {
      name: "A shell line in another sandbox meanwhile",
      unit: "ms",
      torpor: summarize(meanwhile).median,
      running: quiet,
    },
  ];
}
