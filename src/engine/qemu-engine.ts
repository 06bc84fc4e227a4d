/** The real engine: QEMU in a jail, with memory and disks that are small differences from shared files. */
import { utimes } from "node:fs/promises";
import { join } from "node:path";
import { Guest } from "../guest/guest.ts";
import { hasCode } from "../schema/errors.ts";
import { GIB } from "../schema/units.ts";
import type { Running } from "./capture.ts";
import { Compactor, compress, fold } from "./compact.ts";
import type { Engine, StartOptions, Vm } from "./engine.ts";
import { findLeftovers } from "./leftovers.ts";
import { attachDisks, load, specOf, verifyState } from "./load.ts";
import { Pacing } from "./pacing.ts";
import { worthFolding } from "./plan.ts";
import { prepareCgroups } from "./qemu/cgroup.ts";
import { VmDirectory } from "./qemu/directory.ts";
import type { GuestCpu, Host } from "./qemu/host.ts";
import { MappedFiles } from "./qemu/mapped-files.ts";
import type { Qemu } from "./qemu/qemu.ts";
import { virtualBytes } from "./qemu/qemu-img.ts";
import { Spares } from "./qemu/spares.ts";
import { QemuVm } from "./qemu-vm.ts";
import { importLayer, saveDisks } from "./save.ts";
import { shrink } from "./shrink.ts";
import { Standbys } from "./standby.ts";
import { connect, moveClockOn, wake } from "./start.ts";
import { diskGiBOf, filesOnly, isRunnable, type Runnable } from "./state.ts";
import { Storage, type StorageOptions } from "./storage.ts";
import { type Boot, Templates } from "./templates.ts";
import { depart, expectArrival } from "./travel.ts";
import { WarmCache } from "./warm-cache.ts";

/** The next spare lets the first request by, or if no other sandbox is likely to want it, the first work. */
const SPARE_AFTER_MS = { sharedMemory: 20, ownMemory: 500 };

export interface EngineOptions extends StorageOptions {
  host: Host;
  cpu: GuestCpu;
  boot: Boot;
  warmCacheBytes: number;
}

export function openQemuEngine(options: EngineOptions): Engine {
  const { host, log } = options;
  const unlimited = prepareCgroups();
  if (unlimited.length)
    log.info({ unlimited }, "VMs get no cgroup limits here, which takes root and writable cgroups.");
  const root = join(options.home, "vms");
  const storage = new Storage(options);
  const spares = new Spares(root, host, new MappedFiles(options.home, options.disk));
  const warm = new WarmCache(storage, spares, options.warmCacheBytes);
  const standbys = new Standbys(storage, spares);
  const templates = new Templates({ ...options, storage, spares });
  const pacing = new Pacing();
  const parts = { storage, spares, warm, compactor: new Compactor(storage, log) };
  const shrinkParts = { storage, spares, templates, host, log };
  storage.states.collector.onRemoved = (path) => spares.dropUsersOf(path);

  function loadCold(state: Runnable, beforeRunning: (stopped: Qemu) => Promise<void>): Promise<Qemu> {
    const attempt = (): Promise<Qemu> => load(storage, spares, state, { beforeRunning });
    return attempt().catch(async (error: unknown) => {
      if (!hasCode(error, "limit_exceeded")) throw error;
      // On a tmpfs, VMs that are only kept in case hold room for their memory too.
      await Promise.all([warm.free(Number.POSITIVE_INFINITY), spares.clear()]);
      return attempt();
    });
  }

  function replaceSpare(qemu: Qemu, state: Runnable): void {
    const { shared } = state.memory.base;
    const prepare = (): unknown => (shared || qemu.alive) && spares.prepare(specOf(storage, state));
    setTimeout(prepare, shared ? SPARE_AFTER_MS.sharedMemory : SPARE_AFTER_MS.ownMemory).unref();
  }

  async function start(state: Runnable, { owner, session, ...how }: StartOptions): Promise<Vm> {
    const beforeRunning = (stopped: Qemu): Promise<void> => moveClockOn(stopped, state, how);
    const cached = await warm.take(owner, how.identity ? undefined : state, beforeRunning);
    const standby: Running | undefined = how.identity && (await standbys.take(state));
    const qemu = cached ?? standby?.qemu ?? (await loadCold(state, beforeRunning));
    try {
      const running = standby ?? (await connect(qemu, state, session));
      await wake(running, state, how);
      if (!cached && !standby) replaceSpare(qemu, state);
      const vm = new QemuVm(parts, owner, running, how.catchUp?.clock.countdowns);
      // A guest that does not take the room now is offered it again at its next start.
      for (const disk of (state.memory.clean && state.memory.grownDisks) || [])
        await vm.growDisk(disk, diskGiBOf(state, disk)).catch(() => {});
      return vm;
    } catch (error) {
      await qemu.destroy();
      // A cached VM may be killed even now. The session has been spoken to since the save, so a new one starts.
      if (cached) return start(state, { owner, ...how });
      throw error;
    }
  }

  async function takeOver(qemu: Qemu, owner: string): Promise<Vm> {
    const state = await storage.states.peek(owner);
    if (!state || !isRunnable(state)) throw new Error(`${owner} runs, but has no saved memory.`);
    // The last daemon may have died between storing a snapshot's top layers and giving the VM new ones.
    if (
      qemu.directory.hasSavedTop(state.disks.flatMap(({ layers }) => layers.map((layer) => storage.blobs.path(layer))))
    )
      await attachDisks(storage, qemu, state);
    const vm = new QemuVm(parts, owner, { qemu, guest: new Guest(state.memory.machine, state.defaults) });
    await vm.reconnect();
    return vm;
  }

  return {
    host,
    states: storage.states,
    cache: {
      has: (owner) => warm.has(owner),
      drop: (owner) => warm.drop(owner),
      get bytes() {
        return warm.bytes;
      },
      async free(bytes) {
        await Promise.all([bytes > warm.bytes ? spares.clear() : spares.ended(), warm.free(bytes)]);
      },
    },
    start(state, options) {
      const reason = options.identity?.reason;
      const mayBeInCrowd = reason === "create" || reason === "fork";
      return mayBeInCrowd
        ? pacing.start(() => start(state, options), { untilQuiet: reason === "create" })
        : start(state, options);
    },
    withFreshKernel: (pins, files, hardware) => templates.withFreshKernel(pins, files, hardware),
    templateOf: (pins, image, hardware) => templates.ofImage(pins, image, hardware),
    dropTemplates: (tx, imageId) => templates.drop(tx, imageId),
    shareAmong: async (pins, state, count) => (worthFolding(state.memory, count) ? fold(storage, pins, state) : state),
    expectCopies: (state, warmUp) => standbys.prepare(state, warmUp),
    async importDisk(pins, path, how, defaults) {
      const layer = await importLayer(storage, pins, path, how);
      const sizeGiB = Math.ceil((await virtualBytes(storage.blobs.path(layer))) / GIB);
      return filesOnly([{ sizeGiB, layers: [layer] }], defaults);
    },
    shrink: (pins, state, how) => shrink(shrinkParts, pins, state, how),
    compress: (pins, state, how) => compress(storage, pins, state, how),
    depart: (state) => depart(storage, state),
    expectArrival: (record, size, keep) => expectArrival(storage, host, record, size, keep),
    verify: (state) => verifyState(storage, state),
    async rescueFiles(pins, vmId, { disks, defaults }) {
      return filesOnly(await saveDisks(storage, pins, new VmDirectory(join(root, vmId)), disks, "take"), defaults);
    },
    remove: (vmId) => new VmDirectory(join(root, vmId)).remove(),
    findLeftovers: () => findLeftovers(root, log, takeOver),
    markAlive: () => utimes(root, new Date(), new Date()),
    async close() {
      await warm.free(Number.POSITIVE_INFINITY);
      await Promise.all([spares.close(), parts.compactor.close()]);
      await storage.close();
    },
  };
}
