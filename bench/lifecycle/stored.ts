/** What sleepers and snapshots store after real work, and what waking a shrunk sleeper costs. */
import { randomBytes } from "node:crypto";
import { readdirSync, statSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import Database from "better-sqlite3";
import { TemporaryDaemon } from "../../src/bin/temporary-daemon.ts";
import { type Sandbox, Torpor } from "../../src/clients/sdk/index.ts";
import { parseState } from "../../src/engine/state.ts";
import { bytesOnDisk } from "../../src/host/disk.ts";
import { packageRoot } from "../../src/host/paths.ts";
import { MIB } from "../../src/schema/units.ts";
import { type Bench, fewer, type Row, summarize, timed } from "./measure.ts";
import { Ordinary } from "./ordinary.ts";
import { WRITE_A_LINE } from "./workloads.ts";

/** One random MiB repeats too far apart to be compressed, and is quicker to make than all of it would be. */
const random = (mebibytes: number, path: string): string =>
  `head -c 1M /dev/urandom >/tmp/one; yes /tmp/one | head -${mebibytes} | xargs cat >${path}; rm /tmp/one; sync`;
const WRITE_FILE = random(200, "file");
/** Holds 100 MiB of program code and data, which compresses less well than a heap does. */
const HOLD_100_MIB = `mkfifo /dev/shm/ready; python3 -c '
import sys, time
held = bytearray(open(sys.executable, "rb").read(4 << 20).ljust(4 << 20)) * 25
open("/dev/shm/ready", "w").close(); time.sleep(1e9)' >/dev/null 2>&1 & cat /dev/shm/ready`;
/** What Vite's development server needs, of the packages that this project's tests bring. */
const VITE_PACKAGES =
  /^(vite|@?rolldown|@oxc-project|lightningcss.*|detect-libc|postcss|nanoid|picocolors|source-map-js|picomatch|tinyglobby|fdir)$/;
const SERVER = `echo '<script type="module" src="/main.js"></script>' >index.html; touch main.js
git init -q .; git config user.name bench; git config user.email bench@localhost
node node_modules/vite/bin/vite.js --host 127.0.0.1 >/dev/null 2>&1 &
until curl -sf 127.0.0.1:5173 >/dev/null; do kill -0 $! || exit; sleep 0.5; done`;
/** Writes a module of 140 KiB, which Git stores again, and has the server transform it. */
const TURN = `name=$RANDOM.js; echo "export default '$(head -c 105K /dev/urandom | base64 -w0)';" >$name
echo "import './$name';" >>main.js; git add *.js; git commit -qm turn
curl -sf 127.0.0.1:5173/main.js 127.0.0.1:5173/$name >/dev/null`;

const TIMED_STEPS = 10;
/** Before a step that is timed, so that it does not pay for the merging after the ones before. */
const THINKING_MS = 500;

/** A daemon with no warm cache, which shrinks a sleeper at once rather than half a minute later. */
class Shrinking implements AsyncDisposable {
  readonly #daemon: TemporaryDaemon;

  constructor({ env }: Bench) {
    this.#daemon = new TemporaryDaemon({ ...env, TORPOR_WARM_CACHE_MIB: "0", TORPOR_SHRINK_AFTER_SECS: "0.2" });
  }

  async connect(): Promise<Torpor> {
    return new Torpor(await this.#daemon.ready());
  }

  /** Pauses it, and gives what it stores then and once it has been shrunk, in MiB. */
  async sleep(sandbox: Sandbox): Promise<{ paused: number; shrunk: number }> {
    const paused = (await sandbox.pause()).storedBytes / MIB;
    const db = new Database(join(this.#daemon.home, "torpor.db"), { readonly: true });
    const manifest = db.prepare<[string], string>("select manifest from states where holder = ?").pluck();
    while (!parseState(manifest.get(sandbox.id) ?? "").shrunk) await sleep(100);
    db.close();
    return { paused, shrunk: (await sandbox.refresh()).storedBytes / MIB };
  }

  /** All saved files, once that has stopped changing. */
  async storedMiB(): Promise<number> {
    const blobs = join(this.#daemon.home, "blobs");
    for (let last = -1; ; await sleep(5000)) {
      const stats = readdirSync(blobs).flatMap((id) => statSync(join(blobs, id), { throwIfNoEntry: false }) ?? []);
      const bytes = stats.reduce((sum, stat) => sum + bytesOnDisk(stat), 0);
      if (bytes === last) return bytes / MIB;
      last = bytes;
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#daemon[Symbol.asyncDispose]();
  }
}

const sh = (sandbox: Sandbox, command: string): Promise<unknown> =>
  sandbox.exec(command, { check: true, timeoutSecs: 600 });

/** Gives the name of an image that has Vite installed. */
async function imageWithVite(torpor: Torpor): Promise<string> {
  const modules = join(packageRoot, "node_modules");
  const packages = readdirSync(modules).filter((name) => VITE_PACKAGES.test(name));
  if (!packages.includes("vite")) throw new Error("This case needs a checkout of Torpor, after `npm install`.");
  await using sandbox = await torpor.create();
  for (const name of packages) await sandbox.upload(join(modules, name), `node_modules/${name}`);
  await torpor.images.import({ name: "vite", checkpointId: (await sandbox.checkpoint()).id });
  return "vite";
}

export async function turns(bench: Bench): Promise<Row[]> {
  await using daemon = new Shrinking(bench);
  const torpor = await daemon.connect();
  const sandbox = await torpor.create({ image: await imageWithVite(torpor) });
  for (const command of [SERVER, ...Array<string>(10).fill(TURN)]) await sh(sandbox, command);
  const { stdout } = await sandbox.exec("awk '/^VmRSS/ { sum += $2 } END { print sum }' /proc/[0-9]*/status");
  const name = "Ten turns beside a Vite server";
  return [
    { name: `${name}: resident`, unit: "MiB", torpor: Number(stdout) / 1024 },
    ...(await sizes(daemon, name, sandbox)),
  ];
}

async function sizes(daemon: Shrinking, name: string, sandbox: Sandbox): Promise<Row[]> {
  const { paused, shrunk } = await daemon.sleep(sandbox);
  return [
    { name: `${name}: as paused`, unit: "MiB", torpor: paused },
    { name: `${name}: shrunk`, unit: "MiB", torpor: shrunk },
  ];
}

export async function sleepers(bench: Bench): Promise<Row[]> {
  await using daemon = new Shrinking(bench);
  const torpor = await daemon.connect();
  const rows: Row[] = [];
  const measure = async (name: string, sandbox: Sandbox, ...commands: string[]): Promise<void> => {
    await sandbox.resume();
    for (const command of commands) await sh(sandbox, command);
    rows.push(...(await sizes(daemon, name, sandbox)));
  };
  const fresh = await torpor.create();
  await torpor.images.import({ name: "warm", snapshotId: (await fresh.snapshot()).id });
  for (const image of ["base", "warm"]) {
    await using sandbox = await torpor.create({ image });
    await measure(`A 200 MiB random file (${image} image)`, sandbox, WRITE_FILE);
    await measure(`The file deleted after a pause (${image} image)`, sandbox, "rm file");
  }
  await measure("The file deleted before any pause", await torpor.create(), `${WRITE_FILE}; rm file`);
  await measure("70 MiB held", fresh, random(70, "/dev/shm/held"));
  await measure("The 70 MiB freed", fresh, "rm /dev/shm/held");
  return rows;
}

export async function steps(bench: Bench): Promise<Row[]> {
  await using daemon = new Shrinking(bench);
  const torpor = await daemon.connect();
  const sandbox = await torpor.create();
  const rows: Row[] = [];
  const empty = await daemon.storedMiB();
  let done = 0;
  for (const count of [15, 150, ...(bench.runs >= 20 ? [1000] : [])]) {
    const times: number[] = [];
    for (; done < count; done++) {
      const isTimed = done >= count - TIMED_STEPS;
      if (isTimed) await sleep(THINKING_MS);
      await sandbox.files.write(`${done}`, randomBytes(100 * 1024));
      const ms = await timed(() => sandbox.snapshot(), 0);
      if (isTimed) times.push(ms);
    }
    const name = `Write 100 KiB and snapshot, ${count} times`;
    rows.push(
      { name: `${name}: for each`, unit: "MiB", torpor: ((await daemon.storedMiB()) - empty) / count },
      { name: `${name}: the last ${TIMED_STEPS}`, unit: "ms", torpor: summarize(times).median },
    );
  }
  const holder = await torpor.create();
  await sh(holder, random(40, "/dev/shm/held"));
  await holder.snapshot();
  const before = await daemon.storedMiB();
  for (let i = 0; i < 10; i++) await holder.snapshot();
  const each = ((await daemon.storedMiB()) - before) / 10;
  return [...rows, { name: "Another snapshot of an idle guest that holds 40 MiB", unit: "MiB", torpor: each }];
}

export async function shrunk(bench: Bench): Promise<Row[]> {
  await using daemon = new Shrinking(bench);
  const sandbox = await (await daemon.connect()).create();
  await using ordinary = await Ordinary.boot(bench, 1024);
  await Promise.all([sh(sandbox, HOLD_100_MIB), ordinary.run(HOLD_100_MIB)]);
  const samples: Record<"torpor" | "ordinary", number[]>[] = [];
  for (let i = 0; i < fewer(bench); i++) {
    const { shrunk: stored } = await daemon.sleep(sandbox);
    const ours = [await timed(() => sandbox.resume()), await timed(() => sh(sandbox, WRITE_A_LINE), 0), stored];
    await ordinary.pause();
    const theirs = [(await ordinary.savedBytes()) / MIB];
    theirs.unshift(await timed(() => ordinary.resume()), await timed(() => ordinary.run(WRITE_A_LINE), 0));
    samples.push({ torpor: ours, ordinary: theirs });
  }
  const names = [
    ["cold wake", "ms"],
    ["first command", "ms"],
    ["stored", "MiB"],
  ] as const;
  return names.map(([name, unit], i) => {
    const median = (side: "torpor" | "ordinary"): number => summarize(samples.map((each) => each[side][i] ?? 0)).median;
    return { name: `Shrunk, holding 100 MiB: ${name}`, unit, torpor: median("torpor"), ordinary: median("ordinary") };
  });
}
