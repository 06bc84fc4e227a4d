import { once } from "node:events";
import { writeFile } from "node:fs/promises";
import { afterAll, afterEach, beforeAll, vi } from "vitest";
import { tidy } from "../../src/node/upkeep.ts";
import { GIB } from "../../src/schema/units.ts";
import { idsOf } from "./checks.ts";
import { ClockedDaemon } from "./clocked.ts";
import { MemoryEngine } from "./memory-engine.ts";

const ROOMY = { totalBytes: 64 * GIB, availableBytes: 60 * GIB, diskBytes: 1000 * GIB };

/** A whole daemon, with its API and database, on an engine that has no VMs and a host whose room the test sets. */
export class MemoryDaemon extends ClockedDaemon {
  startsEmpty = true;
  engine = new MemoryEngine();
  /** What the host has before any VM takes its share. */
  host = { ...ROOMY };
  options = {
    openEngine: this.engine.open,
    memory: () => ({
      totalBytes: this.host.totalBytes,
      availableBytes: this.host.availableBytes - this.engine.cache.bytes - this.#total("memoryBytes"),
    }),
    freeDiskBytes: () => this.host.diskBytes - this.#total("diskBytes"),
    makeDisk: ({ output }) => writeFile(output, ""),
  };

  #total(cost: "memoryBytes" | "diskBytes") {
    return [...this.engine.vms.values()].reduce((sum, vm) => sum + vm[cost], 0);
  }

  /** The running VM of a sandbox, on which a test can set what its guest does. */
  vm(id: string) {
    return this.engine.vmOf(id);
  }

  /** Keeps the sandbox awake until the result is disposed, as a command that a caller waits for does. */
  use(id: string) {
    return this.daemon.parts.sandboxes.get(id).use("command");
  }

  /** Uses the sandbox to add a mark to its memory and its disk, and gives the marks that its memory then has. */
  async mark(id: string, mark?: string) {
    using _awake = await this.use(id);
    if (mark) this.vm(id).mark(mark);
    return this.vm(id).marks.memory.join(" ");
  }

  async crash(id: string) {
    this.vm(id).crash();
    return this.reaches(id, "ERROR");
  }

  /** Passes time in steps, as the real daemon looks at its sandboxes five times a second. */
  async watch(ms: number, eachStep = () => {}) {
    for (let left = ms; left > 0; left -= 200) {
      eachStep();
      await this.pass(Math.min(left, 200));
    }
    await this.daemon.parts.sandboxes.idle();
  }

  /** What the daemon does once a minute. */
  tidy() {
    return tidy(this.daemon.parts);
  }

  async statusesOf(...ids: string[]) {
    const sandboxes = await Promise.all(ids.map(this.sandbox));
    return sandboxes.map(({ status, pausedBy, terminatedBy }) =>
      [status, pausedBy ?? terminatedBy ?? []].flat().join(":"),
    );
  }
}

/** One daemon for the whole test file. Each test finds it with no sandbox, no saved state and plenty of room. */
export function useMemoryDaemon(env: Record<string, string> = {}) {
  const daemon = new MemoryDaemon(env);
  beforeAll(async () => {
    // The daemon measures its guests' CPU use against this clock, so it must move with the test's.
    const [realNow, start] = [performance.now.bind(performance), daemon.now];
    const clock = vi.spyOn(performance, "now").mockImplementation(() => realNow() + daemon.now - start);
    await daemon.start();
    return () => clock.mockRestore();
  });
  afterEach(async () => {
    daemon.host = { ...ROOMY };
    for (const id of await idsOf(daemon, "sandboxes")) await daemon.delete(`sandboxes/${id}?force=true`);
    for (const list of ["snapshots", "checkpoints"]) {
      for (const id of await idsOf(daemon, list)) await daemon.delete(`${list}/${id}`);
    }
  });
  afterAll(() => daemon.destroy());
  return daemon;
}

/** Makes a VM's next save wait. `begun` resolves when it starts, and `finish` lets it go on. */
export function holdSave(vm) {
  const [started, finished] = [new AbortController(), new AbortController()];
  const finishing = once(finished.signal, "abort");
  vm.beforeSave = () => {
    started.abort();
    return finishing;
  };
  return { begun: once(started.signal, "abort"), finish: () => finished.abort() };
}
