/** `torpor bench`: Torpor beside ordinary QEMU save and restore, in the same run. */

import { mkdtempSync, readdirSync, rmSync } from "node:fs";
import { constants, cpus, totalmem } from "node:os";
import { join } from "node:path";
import { unlessAborted } from "../../src/async/deadline.ts";
import { ensureSetUp } from "../../src/bin/setup.ts";
import { TemporaryDaemon } from "../../src/bin/temporary-daemon.ts";
import { print, table, toJson } from "../../src/clients/cli/print.ts";
import { Torpor } from "../../src/clients/sdk/index.ts";
import { ARCHES } from "../../src/engine/qemu/arch.ts";
import { VmDirectory } from "../../src/engine/qemu/directory.ts";
import { probeHost } from "../../src/engine/qemu/host.ts";
import { findMarked } from "../../src/engine/qemu/processes.ts";
import { run } from "../../src/host/programs.ts";
import { TorporError } from "../../src/schema/errors.ts";
import { GIB } from "../../src/schema/units.ts";
import { readSetting } from "../../src/settings/settings.ts";
import { ensureAssets } from "../../src/setup/assets.ts";
import { CASES } from "./cases.ts";
import type { Bench, Row } from "./measure.ts";

const DEFAULT_CASES = ["wakes", "idle"];

export interface BenchOptions {
  /** Names from CASES, or `all`. */
  cases: string[];
  runs: number;
  json?: boolean | undefined;
}

function qemuPids(home: string): number[] {
  const markers = readdirSync(join(home, "vms")).map((id) => new VmDirectory(join(home, "vms", id)).marker);
  return [...findMarked(new Set(markers)).values()].flat().flatMap(({ pid, isQemu }) => (isQemu ? [pid] : []));
}

/** Runs `work` with two daemons of its own, and leaves nothing behind. */
export async function withBench<T>(runs: number, work: (bench: Bench) => Promise<T>): Promise<T> {
  const cacheDir = readSetting("cacheDir", process.env);
  await ensureSetUp(cacheDir);
  const interrupted = new AbortController();
  for (const name of ["SIGINT", "SIGTERM", "SIGHUP"] as const) {
    process.once(name, () => {
      process.exitCode = 128 + constants.signals[name];
      interrupted.abort();
    });
  }
  // On a real disk: /tmp may be memory, where a sync costs nothing.
  const scratch = mkdtempSync(join(cacheDir, "bench-"));
  process.env.TMPDIR = scratch;
  try {
    const env = { TORPOR_CACHE_DIR: cacheDir, TORPOR_ACCEL: readSetting("accel", process.env) };
    await using daemon = new TemporaryDaemon(env);
    await using coldDaemon = new TemporaryDaemon({ ...env, TORPOR_WARM_CACHE_MIB: "0" });
    const cold = new Torpor(await coldDaemon.ready(interrupted.signal));
    const torpor = new Torpor(await daemon.ready(interrupted.signal));
    const { accel } = await torpor.health();
    const rig = {
      ...(await probeHost(scratch, accel)),
      assets: await ensureAssets(cacheDir, () => {}),
      scratch,
    };
    const vmPids = (of: Torpor): number[] => qemuPids((of === cold ? coldDaemon : daemon).home);
    const bench = { ...rig, env, torpor, cold, runs, vmPids };
    return await unlessAborted(interrupted.signal, work(bench));
  } finally {
    rmSync(scratch, { recursive: true, force: true, maxRetries: 5 });
    if (interrupted.signal.aborted) process.exit();
  }
}

export function formatRows(rows: Row[], yardstick = "ordinary"): string {
  const shown = (value: number | undefined): string | undefined => value?.toFixed(value < 100 ? 1 : 0);
  return table(rows, {
    "": ({ name, unit }) => `${name} (${unit})`,
    Torpor: ({ torpor }) => shown(torpor),
    "Torpor p99": ({ torporP99 }) => shown(torporP99),
    cold: ({ cold }) => shown(cold),
    [yardstick]: ({ ordinary }) => shown(ordinary),
    "times better": ({ torpor, ordinary }) => shown(ordinary && ordinary / torpor),
    running: ({ running }) => shown(running),
    host: ({ host }) => shown(host),
  });
}

export async function runBench({ cases, runs, json }: BenchOptions): Promise<void> {
  const asked = cases.length ? cases.map((name) => name.trim().toLowerCase()) : DEFAULT_CASES;
  const unknown = asked.find((name) => name !== "all" && !Object.hasOwn(CASES, name));
  if (unknown)
    throw new TorporError("invalid_request", `"${unknown}" is not one of ${Object.keys(CASES).join(", ")} or all.`);
  await withBench(runs, async (bench) => {
    const qemu = String(await run(ARCHES[bench.host.arch].qemu, ["--version"])).split(" ")[3];
    const accel = bench.host.accel === "kvm" ? "KVM" : "software emulation";
    const machine = `${cpus().length} cores of ${cpus()[0]?.model}, ${Math.round(totalmem() / GIB)} GiB, QEMU ${qemu}, ${accel}`;
    const rows: Row[] = [];
    for (const [name, measure] of Object.entries(CASES)) {
      if (!asked.includes(name) && !asked.includes("all")) continue;
      console.error(`Measuring: ${name}`);
      rows.push(...(await measure(bench)));
    }
    print(json ? toJson({ machine, runs, rows }) : `${machine}. Medians, with data synced.\n\n${formatRows(rows)}`);
  });
}
