/** The one place that wires a node's parts together. */

import { existsSync, readdirSync } from "node:fs";
import { join } from "node:path";
import type { Logger } from "pino";
import { ensureAdmin } from "../accounts/accounts.ts";
import { Queues } from "../async/queues.ts";
import { Ledger } from "../billing/ledger.ts";
import { Builds } from "../builds/builds.ts";
import { failBuilds } from "../builds/records.ts";
import { ThisNode } from "../cluster/membership.ts";
import type { Engine } from "../engine/engine.ts";
import { probeHost } from "../engine/qemu/host.ts";
import { openQemuEngine } from "../engine/qemu-engine.ts";
import type { StorageOptions } from "../engine/storage.ts";
import { Deliveries } from "../events/deliveries.ts";
import { Events } from "../events/events.ts";
import { Webhooks } from "../events/webhooks.ts";
import type { Clock } from "../host/clock.ts";
import { DiskSpace, freeBytesAt } from "../host/disk.ts";
import { type Memory, memoryReader } from "../host/memory.ts";
import { makeEmptyDisk, removeWorkDir } from "../images/convert/index.ts";
import { failImports } from "../images/import.ts";
import { OptionalImages } from "../images/optional.ts";
import { addressRule } from "../network/addresses.ts";
import { Authority } from "../network/authority.ts";
import { watchEgress } from "../sandboxes/egress.ts";
import { SandboxLogs } from "../sandboxes/logs.ts";
import { reportOomKills } from "../sandboxes/out-of-memory.ts";
import { Sandboxes } from "../sandboxes/sandboxes.ts";
import { MIB } from "../schema/units.ts";
import type { Settings } from "../settings/settings.ts";
import { chooseAccel } from "../setup/accel.ts";
import { ensureAssets, type GuestAssets } from "../setup/assets.ts";
import { Snapshots } from "../snapshots/snapshots.ts";
import { sharedValue } from "../store/store.ts";
import type { Sealed } from "../store/tables.ts";
import { Volumes } from "../volumes/volumes.ts";
import { openDatabase } from "./database.ts";
import { installBoot, keptBoot, makeFolders, readNodeId } from "./home.ts";

/** An engine, and the guest's files that set-up built, unless the home does without them. */
export type OpenEngine = (options: StorageOptions) => Promise<{ engine: Engine; assets: GuestAssets | undefined }>;

export interface OpenOptions {
  settings: Settings;
  log: Logger;
  clock: Clock;
  stopping: AbortSignal;
  /** These four are the machine's own unless given. */
  openEngine?: OpenEngine | undefined;
  memory?: (() => Memory) | undefined;
  freeDiskBytes?: (() => number) | undefined;
  makeDisk?: typeof makeEmptyDisk | undefined;
}

export type OpenNode = Awaited<ReturnType<typeof openNode>>;

/** A home that has its own copies carries on without the cache. */
async function findAssets({ home, cacheDir }: Settings, log: Logger): Promise<GuestAssets | undefined> {
  const selfSufficient = keptBoot(home) !== undefined;
  if (selfSufficient && !existsSync(cacheDir)) return undefined;
  return ensureAssets(cacheDir, (line) => log.info(line)).catch((err: unknown) => {
    if (!selfSufficient) throw err;
    log.warn({ err }, "could not update the guest's files, so new sandboxes get those that the home has");
    return undefined;
  });
}

function qemuEngine(settings: Settings, { totalBytes }: Memory): OpenEngine {
  const { accel, reason } = chooseAccel(settings.accel);
  return async (options) => {
    const { home, log } = options;
    log.info(
      { accel },
      accel === "kvm" ? `Using KVM: ${reason}.` : `Using software emulation, so guests compute slowly: ${reason}.`,
    );
    const assets = await findAssets(settings, log);
    const boot = assets ? await installBoot(home, assets) : keptBoot(home);
    if (!boot) throw new Error("The guest's kernel is missing. Run `torpor setup`.");
    const warmCacheBytes = settings.warmCacheMib === undefined ? totalBytes / 8 : settings.warmCacheMib * MIB;
    const offered = await probeHost(home, accel, settings.cpuModel);
    return { engine: openQemuEngine({ ...options, ...offered, boot, warmCacheBytes }), assets };
  };
}

/** The caller must hold the home's lock. Nothing is adopted or started yet. */
export async function openNode(options: OpenOptions) {
  const { settings, log, clock, stopping, memory = memoryReader(), makeDisk = makeEmptyDisk } = options;
  const { home } = settings;
  const { openEngine = qemuEngine(settings, memory()), freeDiskBytes = () => freeBytesAt(home) } = options;
  const { store, vault } = await openDatabase(settings, log, stopping);
  makeFolders(home);
  const nodeId = await readNodeId(home);
  const scratch = join(home, "tmp");
  const disk = new DiskSpace(freeDiskBytes, settings.minFreeDiskMib * MIB);
  const { engine, assets } = await openEngine({ home, nodeId, store, log, disk });
  const { states, host } = engine;

  const ledger = new Ledger(settings);
  const events = new Events(store, clock);
  const authority = new Authority(async (make) =>
    JSON.parse(
      vault.open(
        (await sharedValue(store, "authority", async () => vault.seal(JSON.stringify(await make())))) as Sealed,
      ),
    ),
  );
  const forWebhooks = { store, vault, events, clock, stopping, addresses: addressRule(settings.egressAllowPrivate) };
  const [webhooks, deliveries] = [new Webhooks(forWebhooks), new Deliveries(forWebhooks)];
  const snapshots = new Snapshots({ store, states, ledger, events, clock });
  const volumes = new Volumes({ store, engine, disk, clock, scratch, makeDisk });
  const images = { nodeId, store, engine, disk, clock, settings, scratch, stopping, imports: new Queues() };
  const optionalImages = new OptionalImages({ ...images, cacheDir: settings.cacheDir, log });
  const sandboxes = new Sandboxes({
    nodeId,
    settings,
    store,
    vault,
    authority,
    engine,
    snapshots,
    ledger,
    events,
    disk,
    memory,
    clock,
    log,
    stopping,
  });
  const builds = new Builds({ ...images, log, snapshots, sandboxes, optionalImages });
  const node = new ThisNode({ nodeId, host, settings, store, sandboxes, disk });
  watchEgress({ settings, store, vault, authority, events, clock, log }, sandboxes);
  reportOomKills({ events, log }, sandboxes);
  const logs = new SandboxLogs({ store, vault, events, log }, sandboxes);

  await node.takeLease();
  await store.write(async (tx) => {
    await ensureAdmin(tx, clock.now());
    await ledger.applyRates(tx, clock.now(), nodeId);
    await failImports(tx, nodeId, "The daemon stopped during the import.");
    await failBuilds(tx, nodeId, "The daemon stopped during the build.", clock.now());
  });
  for (const name of readdirSync(scratch)) await removeWorkDir(join(scratch, name));

  /** Finishes what is under way, and leaves running VMs for the next daemon. */
  const close = async (): Promise<void> => {
    await builds.close();
    await Promise.all([sandboxes.close(), images.imports.drain(), deliveries.close()]);
    await Promise.all([engine.close(), logs.save()]);
    await store.close();
  };
  return {
    settings,
    clock,
    log,
    stopping,
    store,
    vault,
    webhooks,
    deliveries,
    builds,
    engine,
    states,
    disk,
    events,
    snapshots,
    volumes,
    images,
    optionalImages,
    sandboxes,
    logs,
    node,
    assets,
    close,
  };
}
