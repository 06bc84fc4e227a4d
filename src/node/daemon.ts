import { setMaxListeners } from "node:events";
import type { AddressInfo } from "node:net";
import { pino } from "pino";
import { ADMIN } from "../accounts/actor.ts";
import { startCluster } from "../cluster/cluster.ts";
import { HOST_CLOCK } from "../host/clock.ts";
import { installBuiltIn } from "../images/built-in.ts";
import { BASE } from "../images/images.ts";
import { messageOf, TorporError } from "../schema/errors.ts";
import { serveHttps } from "../server/https.ts";
import { buildServer } from "../server/server.ts";
import type { Settings } from "../settings/settings.ts";
import { announce, lockHome, readAdminKey, withdraw } from "./home.ts";
import { type OpenNode, type OpenOptions, openNode } from "./open.ts";
import { startUpkeep } from "./upkeep.ts";

export interface Daemon {
  url: string;
  apiKey: string;
  parts: OpenNode;
  /** Suspends the running sandboxes first, unless the settings of a single machine say not to. */
  stop(): Promise<void>;
  /** Leaves running sandboxes for the next daemon. */
  close(): Promise<void>;
  /** Resolves, with the daemon closed, if it is declared lost or its database fails its check. It should then be started again. */
  gaveUp: Promise<void>;
}

/** With a clock of its own, the caller also decides when time passes, by calling the supervisor's `tick`. */
export type DaemonOptions = Partial<Omit<OpenOptions, "settings" | "stopping">>;

async function prepareBase({ assets, images, sandboxes, store, log }: OpenNode): Promise<void> {
  try {
    if (assets)
      await installBuiltIn(images, "base", { id: assets.baseId, disk: assets.baseDisk, config: assets.baseConfig });
    await sandboxes.expectCreates(ADMIN, BASE);
  } catch (err) {
    // Sandboxes that exist must stay within reach, if only so that deleting some can free a full disk.
    if (!(await store.db.selectFrom("sandboxes").select("id").limit(1).executeTakeFirst())) throw err;
    log.error({ err }, "could not prepare the default template");
  }
}

function localUrl({ address, family, port }: AddressInfo): string {
  const host = address === "0.0.0.0" || address === "::" ? "127.0.0.1" : family === "IPv6" ? `[${address}]` : address;
  return `http://${host}:${port}`;
}

/** Resolves once the daemon can create sandboxes. */
export async function startDaemon(settings: Settings, options: DaemonOptions = {}): Promise<Daemon> {
  const { log = pino({ level: settings.logLevel, base: null }), clock = HOST_CLOCK } = options;
  const { home, host, port } = settings;
  const lock = await lockHome(home);
  const stopping = new AbortController();
  setMaxListeners(0, stopping.signal);
  const parts = await openNode({ ...options, settings, log, clock, stopping: stopping.signal }).catch(
    (error: unknown) => {
      lock[Symbol.dispose]();
      throw error;
    },
  );
  const { node, sandboxes, states } = parts;
  const apiKey = settings.apiKey ?? (await readAdminKey(home));
  const cluster = await startCluster(parts, apiKey);
  const app = await buildServer(parts, apiKey, cluster.link);

  const close = async (): Promise<void> => {
    stopping.abort(new TorporError("unavailable", "The daemon is stopping."));
    await Promise.all([withdraw(home), app.close(), cluster.close()]);
    await parts.close();
    lock[Symbol.dispose]();
  };

  const stop = async (): Promise<void> => {
    // A cluster's node that stays away is declared lost, so it never leaves anything running.
    if (settings.suspendOnStop || cluster.link) {
      await node
        .drain()
        .then(() => cluster.leave())
        .catch((err: unknown) => log.error({ err }, "could not drain this node"));
    }
    const running = sandboxes.running().length;
    if (running) log.info({ running }, "Running sandboxes carry on, and the next daemon adopts them.");
    await close();
  };

  const lost = cluster.lost.then(() => {
    log.warn("This node was declared lost. It starts again, and keeps what it holds as snapshots.");
    // Its VMs are halted, so whatever is waiting on one must be let go.
    for (const { vm } of sandboxes.running()) vm?.disconnect();
    return close();
  });

  const listen = (): Promise<string> =>
    app
      .listen({ host, port, listenTextResolver: (address) => `Torpor is listening on ${address}` })
      .catch((error: unknown) => {
        throw new Error(`Cannot listen on TORPOR_HOST ${host} and TORPOR_PORT ${port}: ${messageOf(error)}`);
      });

  try {
    await sandboxes.supervisor.start();
    // Nodes that start together need each other's files from here on. The router refuses all else until this one serves.
    if (cluster.link) await listen();
    await prepareBase(parts);
    if (!cluster.link) await listen();
    await serveHttps(parts, app.server);
    node.serving = true;
    await node.renewLease().catch(() => {});
  } catch (error) {
    await close();
    throw error;
  }
  const url = localUrl(app.server.address() as AddressInfo);
  await announce(home, { url, apiKey });
  startUpkeep(parts, { ticks: !options.clock });
  const damaged = new Promise<void>((resolve) => {
    parts.store.requireIntact(stopping.signal).then(
      () => states.collector.sweep().catch((err: unknown) => log.error({ err }, "could not look for leftover files")),
      (err: unknown) => {
        if (stopping.signal.aborted) return;
        log.error({ err }, "The database failed its check. Nothing has been deleted since the start.");
        resolve(close());
      },
    );
  });
  return { url, apiKey, parts, stop, close, gaveUp: Promise.race([lost, damaged]) };
}
