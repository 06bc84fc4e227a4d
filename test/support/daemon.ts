import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, readdirSync, readFileSync, rmSync, statSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import Database from "better-sqlite3";
import { removeCgroup } from "../../src/engine/qemu/cgroup.ts";
import { VmDirectory } from "../../src/engine/qemu/directory.ts";
import { findMarked, Process } from "../../src/engine/qemu/processes.ts";
import { packageRoot } from "../../src/host/paths.ts";
import { Api, until } from "./api.ts";
import { clonePreparedHome } from "./prepared-home.ts";

export const CLI = join(packageRoot, "dist", "cli.js");
export const SECRET_KEY = "the same on every node";

/** A real `torpor serve` on a home and port of its own. */
export class TestDaemon extends Api {
  /** With a space, and too long for a socket's path, as a user's may be. */
  home = join(mkdtempSync(join(tmpdir(), "torpor-test-")), `a home ${"x".repeat(100)}`);
  log: Record<string, unknown>[] = [];
  process;
  postgres;
  /** What it has written to stderr since it last started. */
  said = "";
  /** Otherwise the home starts as a clone of a prepared one, whose saved files it shares by hard links. */
  startsEmpty = false;
  /** The build of Torpor that it runs. */
  cli = CLI;

  /** `command` wraps the daemon, as `["ip", "netns", "exec", "NAME"]` does. */
  constructor(
    public env: Record<string, string> = {},
    public command: string[] = [],
  ) {
    super("", "");
  }

  /** With TEST_DATABASE=postgres, the same tests run on a cluster of one node. */
  async useDatabase() {
    if (process.env.TEST_DATABASE !== "postgres" || this.postgres) return;
    this.postgres = await new (await import("./servers.ts")).Postgres("127.0.0.1").start();
    Object.assign(this.env, {
      TORPOR_DATABASE_URL: this.postgres.urlOf("postgres"),
      TORPOR_NODE_URL: "http://127.0.0.1",
      TORPOR_SECRET_KEY: SECRET_KEY,
      TORPOR_LEASE_SECS: "600",
    });
  }

  /** Gives a first start its database and its home. */
  async prepare() {
    await this.useDatabase();
    if (process.env.TEST_WARM_CACHE_MIB) this.env.TORPOR_WARM_CACHE_MIB ??= process.env.TEST_WARM_CACHE_MIB;
    const { TORPOR_DATABASE_URL, TORPOR_CACHE_DIR, TORPOR_HOME } = this.env;
    if (this.startsEmpty || TORPOR_DATABASE_URL || TORPOR_CACHE_DIR || TORPOR_HOME || existsSync(this.home)) return;
    await clonePreparedHome(this.home, async (home) => {
      const first = new TestDaemon();
      rmSync(join(first.home, ".."), { recursive: true });
      first.home = home;
      await first.start().finally(() => first.stop());
    });
  }

  /** Starts on the same home and port as last time. */
  async start(env: Record<string, string> = {}) {
    Object.assign(this.env, env);
    await this.prepare();
    const inherited = Object.entries(process.env).filter(([name]) => !/^TORPOR_(?!CACHE_DIR|ACCEL)/.test(name));
    const port = this.url ? new URL(this.url).port : "0";
    const [program, ...args] = [...this.command, process.execPath, "--enable-source-maps", this.cli, "serve"];
    // Files that change by themselves would upset the tests that count or damage them.
    const steady = this.cli === CLI && { TORPOR_SHRINK_AFTER_SECS: process.env.TEST_SHRINK_AFTER_SECS ?? "0" };
    const child = spawn(program, args, {
      env: { ...Object.fromEntries(inherited), ...steady, TORPOR_HOME: this.home, TORPOR_PORT: port, ...this.env },
    });
    this.process = child;
    this.said = "";
    child.stderr.on("data", (text) => {
      this.said += text;
    });
    createInterface(child.stdout).on("line", (line) => {
      const entry = line.startsWith("{") ? JSON.parse(line) : { msg: line };
      this.log.push(entry);
      if (entry.level >= 50 || process.env.TEST_LOG) console.error(line.slice(0, 2000));
    });
    let closed = false;
    child.on("close", () => {
      closed = true;
    });
    const file = join(this.home, "daemon.json");
    const announced = () => existsSync(file) && JSON.parse(readFileSync(file, "utf8"));
    await until(() => closed || announced()?.pid === child.pid, 200_000);
    if (closed) throw new Error(`The daemon did not start: ${this.said}`);
    ({ url: this.url, apiKey: this.key } = announced());
    return this;
  }

  async stop(signal: NodeJS.Signals = "SIGTERM") {
    const child = this.process;
    if (!child || child.exitCode !== null || child.signalCode !== null) return;
    child.kill(signal);
    await once(child, "exit");
  }

  async restart(signal: NodeJS.Signals = "SIGTERM", env: Record<string, string> = {}) {
    await this.stop(signal);
    return this.start(env);
  }

  /** Variables that point a client at this daemon. */
  get clientEnv() {
    return { TORPOR_URL: this.url, TORPOR_API_KEY: this.key, TORPOR_HOME: this.home };
  }

  /** Each VM's folder and QEMU pid, spares included. */
  vms() {
    return vmsOf(this.home);
  }

  /** The bytes on disk of all saved state. */
  blobBytes() {
    const blobs = join(this.home, "blobs");
    const sizes = readdirSync(blobs).map((name) => statSync(join(blobs, name), { throwIfNoEntry: false })?.blocks ?? 0);
    return 512 * sizes.reduce((sum, blocks) => sum + blocks, 0);
  }

  /** Reads the database, beside the daemon. */
  query(sql: string, ...values: unknown[]) {
    if (this.postgres) return this.postgres.querySync(sql, values);
    const db = new Database(join(this.home, "torpor.db"), { readonly: true });
    try {
      return db.prepare(sql).all(...values);
    } finally {
      db.close();
    }
  }

  /** The pid of a running sandbox's QEMU. */
  pidOf(id: string) {
    const [{ vmId }] = this.query("select vmId from sandboxes where id = ?", id);
    return this.vms().find((vm) => vm.id === vmId)?.pid;
  }

  /** The saved state of a sandbox, snapshot, checkpoint or volume, and the path of each of its files. */
  stateOf(holder: string) {
    const [{ manifest }] = this.query("select manifest from states where holder = ?", holder);
    return { ...JSON.parse(manifest), path: (blob) => join(this.home, "blobs", blob.id) };
  }

  async destroy() {
    await this.stop("SIGKILL");
    await destroyHome(this.home);
    await this.postgres?.destroy();
    rmSync(join(this.home, ".."), { recursive: true, force: true });
  }
}

export function vmsOf(home: string) {
  const root = join(home, "vms");
  const directories = existsSync(root) ? readdirSync(root).map((id) => new VmDirectory(join(root, id))) : [];
  const markers = directories.flatMap((directory) => {
    try {
      return [{ directory, marker: directory.marker }];
    } catch {
      return [];
    }
  });
  const found = findMarked(new Set(markers.map(({ marker }) => marker)));
  return markers.map(({ directory, marker }) => ({
    id: directory.id,
    pids: (found.get(marker) ?? []).map(({ pid }) => pid),
    pid: found.get(marker)?.find(({ isQemu }) => isQemu)?.pid,
  }));
}

/** Ends every VM of a home whose daemon has stopped, and removes the home. */
export async function destroyHome(home: string) {
  await until(async () => {
    const pids = vmsOf(home).flatMap((vm) => vm.pids);
    await Promise.all(pids.map((pid) => new Process(pid).end()));
    return pids.length === 0;
  });
  await Promise.all(vmsOf(home).map(({ id }) => removeCgroup(id)));
  rmSync(home, { recursive: true, force: true, maxRetries: 5 });
}
