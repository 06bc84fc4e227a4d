/**
 * A standby is a state that is already loaded and stopped, waiting to become the next sandbox that is made from it. A
 * create or a fork then costs only its identity. Its processes stay frozen, except during a warm-up, and it has no network.
 */

import { setTimeout as sleep } from "node:timers/promises";
import { LRUCache } from "lru-cache";
import { control } from "../guest/command-wire.ts";
import { signalCommand, startCommand } from "../guest/commands.ts";
import type { Guest } from "../guest/guest.ts";
import { waitForExit } from "../guest/output.ts";
import { freezeProcesses, rehearseThaw, thaw } from "../guest/system.ts";
import { hasIdleCore } from "../host/cpu.ts";
import type { CommandLine } from "../schema/commands.ts";
import { MIB } from "../schema/units.ts";
import type { Running } from "./capture.ts";
import type { WarmUp } from "./engine.ts";
import { load, specOf, verifyState } from "./load.ts";
import type { Qemu } from "./qemu/qemu.ts";
import { type Spares, UNUSED_MS } from "./qemu/spares.ts";
import { answerOf, connect } from "./start.ts";
import { blobsOf, bytesToLoad, ownBytes, type Runnable } from "./state.ts";
import type { Storage } from "./storage.ts";

/** Each step gets no longer than this before the guest is anyone's sandbox. */
const STEP_MS = 10_000;
/** Under emulation, its first timer ticks are slow, so it runs at least this long. */
const LOOK_MS = 100;
/** A standby holds its deltas in memory. */
const MAX_DELTA_BYTES = 32 * MIB;
/** A ready check may be no more than a long sleep. */
const WARM_UP_SECS = 3;
/** It counts against no account, so one whose processes have taken more than this is not kept. */
const MAX_PRIVATE_BYTES = 256 * MIB;
const MAX_LOOKS = 50;

interface Standby {
  guest: Guest;
  /** Aborted when it is wanted. */
  waiting: AbortController;
  /** Resolves once it has been stopped, or has let go of what it was doing because it is wanted. */
  quiet: Promise<void>;
}

function keyOf(state: Runnable): string {
  return blobsOf(state)
    .map(({ id }) => id)
    .join();
}

async function runThawed(guest: Guest, command: CommandLine, wanted: AbortSignal): Promise<void> {
  await thaw(guest);
  const { id } = await startCommand(guest, { command, timeoutSecs: WARM_UP_SECS, foreground: true });
  await waitForExit(guest, id, wanted).catch(() =>
    signalCommand(guest, id, "SIGKILL").then(() => waitForExit(guest, id)),
  );
  await Promise.all([control(guest, id, "release"), freezeProcesses(guest)]);
}

/** A warm-up that is billed has as much right to a core as a sandbox has. Any other waits for an idle one. */
async function waitForTurn(warmUp: WarmUp | undefined, wanted: AbortSignal): Promise<WarmUp | undefined> {
  for (let looks = 0; looks < MAX_LOOKS; looks++) {
    await sleep(LOOK_MS, undefined, { signal: wanted, ref: false }).catch(() => {});
    if (!warmUp || wanted.aborted) break;
    if (warmUp.bill || hasIdleCore()) return warmUp;
  }
  return undefined;
}

async function getReady({ qemu, guest }: Running, planned: WarmUp | undefined, wanted: AbortSignal): Promise<void> {
  const warmUp = await waitForTurn(planned, wanted);
  if (warmUp) {
    const began = performance.now();
    await answerOf(qemu, runThawed(guest, warmUp.command, wanted), STEP_MS).finally(() =>
      warmUp.bill?.(performance.now() - began),
    );
  }
  if (wanted.aborted) return;
  await qemu.stop();
  if (qemu.process.privateBytes() > MAX_PRIVATE_BYTES) throw new Error("the standby has grown too large");
}

export class Standbys {
  readonly #storage: Storage;
  readonly #spares: Spares;
  readonly #standbys = new WeakMap<Qemu, Standby>();
  readonly #copiedLately = new LRUCache<string, true>({ max: 1000, ttl: UNUSED_MS });

  constructor(storage: Storage, spares: Spares) {
    this.#storage = storage;
    this.#spares = spares;
  }

  /** For a state that has just been copied, and is pinned. An image is there to be used again; any other must be copied twice. */
  prepare(state: Runnable, warmUp?: WarmUp): void {
    const { memory } = state;
    const key = keyOf(state);
    if (!memory.clean || memory.mounted !== memory.machine.disks || bytesToLoad(state) > MAX_DELTA_BYTES) return;
    const wantedAgain = warmUp || ownBytes(state) === 0 || this.#copiedLately.has(key);
    this.#copiedLately.set(key, true);
    const files = blobsOf(state).map((blob) => this.#storage.blobs.path(blob));
    if (wantedAgain) this.#spares.keep(key, files, () => this.#load(state, warmUp));
  }

  /** It runs, and its session is open. */
  async take(state: Runnable): Promise<Running | undefined> {
    const qemu = await this.#spares.claim(keyOf(state));
    const standby = qemu && this.#standbys.get(qemu);
    if (!standby) return undefined;
    standby.waiting.abort();
    try {
      await standby.quiet;
      // The new sandbox will need the files themselves, and not only what was loaded from them.
      await Promise.all([qemu.continue(), verifyState(this.#storage, state)]);
      return { qemu, guest: standby.guest };
    } catch {
      return void (await qemu.destroy());
    }
  }

  async #load(state: Runnable, warmUp: WarmUp | undefined): Promise<Qemu> {
    using pins = this.#storage.states.pin();
    pins.keep(state);
    // The create that used the last one is answered first.
    await sleep(1);
    const qemu = await load(this.#storage, this.#spares, state);
    this.#spares.prepare(specOf(this.#storage, state));
    try {
      const { guest } = await connect(qemu, state);
      await answerOf(qemu, rehearseThaw(guest), STEP_MS);
      const waiting = new AbortController();
      const quiet = getReady({ qemu, guest }, warmUp, waiting.signal);
      quiet.catch(() => qemu.kill());
      this.#standbys.set(qemu, { guest, waiting, quiet });
      return qemu;
    } catch (error) {
      await qemu.destroy();
      throw error;
    }
  }
}
