import { rm } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import type { Torpor } from "../../src/clients/sdk/index.ts";
import { run } from "../../src/host/programs.ts";
import type { Rig } from "./ordinary.ts";
import type { Subject } from "./subject.ts";
import { WRITE_A_LINE } from "./workloads.ts";

/** Between timed calls, so that none pays for the clean-up after the one before. */
const REST_MS = 200;

export interface Bench extends Rig {
  /** A daemon on default settings, and one with no warm cache. */
  torpor: Torpor;
  cold: Torpor;
  /** The pids of one daemon's QEMU processes, spares included. */
  vmPids(daemon: Torpor): number[];
  /** The settings for any other daemon that a case needs. */
  env: Record<string, string>;
  runs: number;
}

export interface Row {
  name: string;
  unit: "ms" | "MiB" | "%";
  torpor: number;
  torporP99?: number;
  cold?: number | undefined;
  ordinary?: number | undefined;
  /** The same command on a sandbox that is running, and on the host itself. */
  running?: number;
  host?: number;
}

/** How many runs a slow measurement gets. */
export function fewer({ runs }: Bench): number {
  return Math.ceil(runs / 4);
}

export interface Timing {
  median: number;
  p99: number;
}

export function summarize(samples: readonly number[]): Timing {
  const sorted = samples.toSorted((a, b) => a - b);
  const at = (share: number): number => sorted[Math.ceil(share * sorted.length) - 1] ?? Number.NaN;
  return { median: at(0.5), p99: at(0.99) };
}

export async function timed(work: () => Promise<unknown>, restMs = REST_MS): Promise<number> {
  if (restMs) await sleep(restMs);
  const began = performance.now();
  await work();
  return performance.now() - began;
}

export async function sampled(runs: number, sample: () => Promise<number>): Promise<Timing> {
  const samples = [];
  for (let i = 0; i < runs; i++) samples.push(await sample());
  return summarize(samples);
}

/**
 * On a host that is itself a VM, memory that has lain free for seconds can be over ten times slower to fill than memory
 * that was just freed. This gives the next large save the latter, whichever side makes it.
 */
export async function freshenFreeMemory(scratch: string): Promise<void> {
  const file = join(scratch, "filler");
  await run("dd", ["if=/dev/zero", `of=${file}`, "bs=1M", "count=1024"]);
  await rm(file);
}

export interface Cycles {
  pause: Timing;
  resume: Timing;
  savedBytes: number;
}

export interface Routine {
  runs: number;
  /** Untimed, before each pause. */
  before?: (subject: Subject) => Promise<unknown>;
}

/** Each round writes a file, and then pauses and resumes. */
export async function cycle(subject: Subject, { runs, before }: Routine): Promise<Cycles> {
  const [pauses, resumes, sizes] = [[], [], []] as [number[], number[], number[]];
  for (let i = 0; i < runs; i++) {
    await before?.(subject);
    await subject.run(WRITE_A_LINE);
    pauses.push(await timed(() => subject.pause()));
    sizes.push(await subject.savedBytes());
    resumes.push(await timed(() => subject.resume()));
  }
  return { pause: summarize(pauses), resume: summarize(resumes), savedBytes: summarize(sizes).median };
}
