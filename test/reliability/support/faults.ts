/** Runs an operation with a fault at one of its steps, and checks what is left. */
import { existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { afterAll, beforeAll, expect } from "vitest";
import { findProgram, run } from "../../../src/host/programs.ts";
import { runAsRoot } from "../../../src/setup/apt.ts";
import { until } from "../../support/api.ts";
import { TestDaemon } from "../../support/daemon.ts";
import { audit } from "./audit.ts";
import { OPERATIONS, SHRINKING, TRAVELLING } from "./operations.ts";
import { Witness } from "./witness.ts";

const ALL = { ...OPERATIONS, ...SHRINKING, ...TRAVELLING };

export type Fault = "daemon" | "qemu" | "disk";

class FaultyDaemon extends TestDaemon {
  #plan = join(mkdtempSync(join(tmpdir(), "torpor-faults-")), "plan");
  #filler = join(dirname(this.home), "filler");
  #origin;

  constructor() {
    super({
      NODE_OPTIONS: `--import=${new URL("preload.mjs", import.meta.url)}`,
      TORPOR_LOG_LEVEL: process.env.TEST_LOG ? "info" : "silent",
    });
    this.env.FAULT_PLAN = this.#plan;
  }

  /** Puts the home on an ext4 of 1.5 GiB. Mounting it takes root or sudo. */
  async mountSmallDisk() {
    const [image, owner] = [join(dirname(this.#plan), "disk"), `root_owner=${process.getuid()}:${process.getgid()}`];
    await run(findProgram("mke2fs"), ["-q", "-t", "ext4", "-m", "0", "-E", owner, image, "1536M"]);
    await runAsRoot(["mount", "-o", "loop", image, dirname(this.home)]);
    mkdirSync(this.home);
    this.unmount = () => runAsRoot(["umount", "--lazy", dirname(this.home)]);
  }

  async destroy() {
    // A mount point cannot be removed, so with a small disk the first try fails at its last step.
    await super.destroy().catch(() => this.unmount().then(() => super.destroy()));
    rmSync(dirname(this.#plan), { recursive: true });
  }

  #trace() {
    return readFileSync(`${this.#plan}.trace`, "utf8").split("\n").slice(0, -1);
  }

  faulted() {
    return this.#trace().includes("FAULT");
  }

  /** For the next daemon, if this one has ended. */
  async arm(plan) {
    writeFileSync(this.#plan, JSON.stringify(plan));
    if (this.process.signalCode) return;
    this.process.kill("SIGUSR2");
    await until(() => !existsSync(this.#plan) || this.process.signalCode);
  }

  /** A new sandbox whose saved state is one mark behind its synced disk. */
  async #subject() {
    this.#origin ??= await Witness.start(this).then(async (witness) => {
      const { id: snapshotId } = await this.post(`sandboxes/${witness.id}/snapshots`);
      await this.remove(witness.id);
      return { witness, snapshotId };
    });
    const witness = this.#origin.witness.copy(await this.create({ snapshotId: this.#origin.snapshotId }));
    await witness.check();
    await witness.sync();
    return witness;
  }

  /** Only a VM's own death may cost its unsaved memory, and then both ways back must work. */
  async #expectWhole(witness: Witness, fault: Fault, from: "disk" | "saved", check?) {
    const { status, errorMessage } = await this.sandbox(witness.id);
    if (status === "TERMINATED") return;
    if (status === "ERROR") {
      expect({ fault, errorMessage }).toEqual({ fault: "qemu", errorMessage: expect.stringContaining("stopped") });
      expect(await this.resume(witness.id, { from })).toMatchObject({ status: "RUNNING", recoveredFrom: from });
      if (from === "saved") {
        const seen = (await witness.advance()).slice(0, -1);
        expect(seen).toEqual(witness.marks.slice(0, Math.max(seen.length, this.#origin.witness.marks.length)));
      }
      await witness.checkDisk();
    } else {
      await this.resume(witness.id);
      await witness.checkDisk();
      await witness.check();
      await check?.();
    }
    await this.remove(witness.id);
  }

  /** `at` is a step's number, or its name, as `commit` or `commit 2`. Gives the names of the steps reached. */
  async trial(name: keyof typeof ALL, fault: Fault, at: number | string) {
    const witness = await this.#subject();
    const operation = await ALL[name]({ daemon: this, witness, origin: this.#origin });
    await audit(this);
    const before = await this.sandbox(witness.id);
    await this.arm({ fault, at, filler: this.#filler, pids: this.vms().flatMap(({ pid }) => pid ?? []) });
    const error = await operation.act().then(
      () => undefined,
      (failure) => failure,
    );
    // Clearing up goes on after the reply, and has steps of its own.
    if (!error) await audit(this, { unless: () => this.faulted() });
    await this.arm(null);
    rmSync(this.#plan, { force: true });
    const [steps, faulted] = [this.#trace().filter((step) => step !== "FAULT"), this.faulted()];
    if (faulted && fault === "daemon") await this.restart("SIGKILL");
    rmSync(this.#filler, { force: true });
    if (error && !faulted) throw error;
    if (error && fault === "disk") expect(error.message).toMatch(/disk is full|no space|free disk/i);
    if (error && fault === "qemu") expect(error.message).toMatch(/VM|QEMU|process/);

    await audit(this);
    const { pausedBy, ...left } = await this.sandbox(witness.id);
    // The daemon suspends a sandbox that is writing to a nearly full disk.
    const status = fault === "disk" && pausedBy === "disk" ? "RUNNING" : left.status;
    const after = operation.becomes ?? before.status;
    expect([after, error && before.status, fault === "qemu" && after !== "TERMINATED" && "ERROR"]).toContain(status);
    const copies = (await operation.copies?.(!error)) ?? [];
    const source = (await operation.history?.(!error)) ?? witness;
    const from = steps.length % 2 && !name.endsWith("compaction") ? "disk" : "saved";
    for (const copy of copies) await this.#expectWhole(copy, fault, from);
    await this.#expectWhole(source, fault, from, operation.check);
    await audit(this);
    return { steps, faulted };
  }
}

export function useFaultyDaemon({ smallDisk = false, env = {} } = {}) {
  const daemon = new FaultyDaemon();
  beforeAll(async () => {
    if (smallDisk) await daemon.mountSmallDisk();
    await daemon.start(env);
  });
  afterAll(() => daemon.destroy());
  return daemon;
}
