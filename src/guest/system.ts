/** What the agent keeps for good, and the two batches round every save. */

import { hash, randomBytes } from "node:crypto";
import type { Accel } from "../host/arch.ts";
import { newId } from "../schema/ids.ts";
import { type Batch, ints, longs, Out, type Step } from "./batch.ts";
import type { Guest } from "./guest.ts";
import { AT, AT_FDCWD, MS, O } from "./linux.ts";
import { type FileStat, parseStat, statx } from "./stat.ts";

/**
 * Descriptors that the agent keeps for good, so that the hot paths open nothing.
 * Saved states rely on these numbers. 48 to 63 belong to the network.
 */
export const FD = {
  cgroup: 24,
  freezer: 25,
  random: 26,
  identity: 27,
  hostname: 28,
  machineId: 29,
  blockDriver: 30,
  modules: 31,
  /** The root disk's; each volume's follows. */
  firstDisk: 32,
  kernelLog: 47,
} as const;

export const RUN = "/run/torpor";
export const KEEP_AWAKE = `${RUN}/keep-awake`;
/** Holds the input that commands were started with, until they have read it. */
export const INPUT_DIRECTORY = `${RUN}/input`;
export const KERNEL_LOG = "/dev/kmsg";
export const INERT = MS.NOSUID | MS.NODEV | MS.NOEXEC;
const O_CLOEXEC = 0o2000000;
const CLOCK_REALTIME = 0;
const RNDADDENTROPY = 0x40085203;
const EIO = -5;
const RNDRESEEDCRNG = 0x5207;
export const OPTIONAL = { optional: true };
export const URGENT = { urgent: true };

export interface Identity {
  id: string;
  reason: "create" | "fork" | "rollback" | "recover";
  parentId: string | null;
}

export interface Mount {
  path: string;
  readOnly: boolean;
}

/** Moves a descriptor of this batch to a number that outlives sessions. */
export function keep(batch: Batch, opened: Step, fd: number): void {
  batch.call("dup3", [opened, fd, O_CLOEXEC]);
}

export function mount(batch: Batch, type: string, path: string, flags: number, options = ""): void {
  batch.call("mkdirat", [AT_FDCWD, path, 0o755], OPTIONAL);
  batch.call("mount", [type, path, type, flags, options]);
}

/** Makes a directory and its parents. Failures show when the directory is used. */
export function makeDirectories(batch: Batch, path: string): Step[] {
  const parts = path.split("/").filter(Boolean);
  let parent: number | Step = AT_FDCWD;
  let prefix = "";
  return parts.map((part, i) => {
    // Each of a deep path's prefixes in full would not fit in a frame.
    if (i > 0 && i % 32 === 0) {
      parent = batch.call("openat", [parent, prefix, O.PATH], { fd: "batch", optional: true });
      prefix = ".";
    }
    prefix += `/${part}`;
    return batch.call("mkdirat", [parent, prefix, 0o755], OPTIONAL);
  });
}

export function setClock(batch: Batch): void {
  const now = Date.now();
  batch.call("clock_settime", [CLOCK_REALTIME, longs(Math.floor(now / 1000), (now % 1000) * 1e6)]);
}

/** The file may hold something longer, which root wrote there. */
function overwrite(batch: Batch, fd: number, content: string): void {
  batch.write(fd, content);
  batch.call("ftruncate", [fd, Buffer.byteLength(content)]);
}

function setIdentity(batch: Batch, { id, reason, parentId }: Identity): void {
  batch.call("ioctl", [FD.random, RNDADDENTROPY, Buffer.concat([ints(256, 32), randomBytes(32)])]);
  batch.call("ioctl", [FD.random, RNDRESEEDCRNG, 0]);
  batch.call("sethostname", [id, id.length]);
  overwrite(batch, FD.hostname, `${id}\n`);
  overwrite(batch, FD.machineId, `${hash("sha256", id).slice(0, 32)}\n`);
  const identity = JSON.stringify({ id, parentId, reason, generation: randomBytes(8).toString("hex") });
  overwrite(batch, FD.identity, `${identity}\n`);
}

/**
 * Stops the guest's processes and writes its files out, so that the disk alone is a true checkpoint.
 * Requests are held from here until `thaw`. Resolves to false if the agent answered, but the processes could not be
 * stopped or a disk could not be written.
 */
export async function freeze(guest: Guest, disks: number, accel: Accel): Promise<boolean> {
  guest.channel.hold();
  const fds = Array.from({ length: disks }, (_, disk) => FD.firstDisk + disk);
  const { steps, probes } = await guest.run(
    "freeze the guest",
    (batch) => ({
      steps: [batch.write(FD.freezer, "1", OPTIONAL), ...fds.map((fd) => batch.call("syncfs", [fd], OPTIONAL))],
      // An ext4 that has shut down, as it does after an error, writes nothing and yet lets a sync succeed. This it fails.
      probes: fds.map((fd) => batch.call("fgetxattr", [fd, "trusted.torpor", 0, 0], OPTIONAL)),
    }),
    { urgent: true, thenQuiet: accel === "tcg" ? "spin" : "sleep" },
  );
  return steps.every((step) => step.ok) && probes.every((probe) => probe.result !== EIO);
}

/**
 * Sets the clock, and a new identity if there is one, before any of the guest's processes runs again.
 * Rejects if either could not be set. A guest that lacks its new identity must then be ended.
 * `lastly` adds calls that come after that, and may all fail.
 */
export async function thaw(guest: Guest, identity?: Identity, lastly?: (batch: Batch) => void): Promise<void> {
  const answered = guest.run(
    identity ? "give the guest its identity" : "set the guest's clock",
    (batch) => {
      if (identity) setIdentity(batch, identity);
      setClock(batch);
    },
    URGENT,
  );
  const letRun = (batch: Batch): void => {
    lastly?.(batch);
    batch.write(FD.freezer, "0", OPTIONAL);
  };
  // Every later request is behind this one, so nobody needs to wait for it.
  guest.run("thaw the guest", letRun, URGENT).catch(() => {});
  guest.channel.release();
  await answered;
}

/** Stops the guest's processes until `thaw`, and writes nothing out. */
export async function freezeProcesses(guest: Guest): Promise<void> {
  await guest.run("freeze the guest", (batch) => batch.write(FD.freezer, "1"));
}

/** All of a new sandbox's thaw but the thaw itself, so that under emulation its code is already translated. */
export async function rehearseThaw(guest: Guest): Promise<void> {
  const rehearsal = (batch: Batch): void => {
    setIdentity(batch, { id: newId("sbx"), reason: "create", parentId: null });
    setClock(batch);
    batch.write(FD.freezer, "1");
  };
  await guest.run("ready the guest", rehearsal, URGENT);
}

export interface ClockAndKeepAwake {
  /** The guest's clock minus the host's, beyond what the round trip explains. */
  clockErrorMs: number;
  /** What was last written to the keep-awake file, and when. */
  keepAwake: { text: string; file: FileStat } | null;
}

/** One cheap look at a running guest. It is not activity. */
export async function readClockAndKeepAwake(guest: Guest): Promise<ClockAndKeepAwake> {
  const before = Date.now();
  const { clock, file, text } = await guest.run(
    "read the guest's clock",
    (batch) => {
      const opened = batch.open(KEEP_AWAKE, O.NONBLOCK, OPTIONAL);
      return {
        clock: batch.call("clock_gettime", [CLOCK_REALTIME, new Out(16)]),
        file: statx(batch, opened, "", AT.EMPTY_PATH, OPTIONAL),
        text: batch.read(opened, 32, 0, OPTIONAL),
      };
    },
    { passive: true },
  );
  const guestMs = Number(clock.output.readBigInt64LE(0)) * 1000 + Number(clock.output.readBigInt64LE(8)) / 1e6;
  return {
    clockErrorMs: guestMs - Math.min(Math.max(guestMs, before), Date.now()),
    keepAwake: text.result > 0 ? { text: text.output.toString(), file: parseStat(file) } : null,
  };
}

export async function correctClock(guest: Guest): Promise<void> {
  await guest.run("set the guest's clock", setClock, { passive: true });
}
