import type { AddressInfo } from "node:net";
import { type Logger, pino } from "pino";
import { ADMIN } from "../accounts/actor.ts";
import { pruneIdempotencyKeys } from "../api/idempotency.ts";
import { messageOf, TorporError } from "../errors.ts";
import type { Clock, Core } from "../sandboxes/core.ts";
import { watchEgress } from "../sandboxes/egress.ts";
import { pruneEvents } from "../sandboxes/events.ts";
import { drain } from "../sandboxes/nodes.ts";
import { findOrigin } from "../sandboxes/origins.ts";
import { recover } from "../sandboxes/recover.ts";
import { prepareSpare } from "../sandboxes/sessions.ts";
import { tick, watchSandboxes } from "../sandboxes/supervise.ts";
import type { Settings } from "../settings.ts";
import { announce, lockHome, readAdminKey, withdraw } from "./home.ts";
import { closeCore, openCore } from "./open.ts";
import { buildServer } from "./server.ts";

const TICK_MS = 200;
const UPKEEP_MS = 60_000;

export interface Daemon {
  url: string;
  apiKey: string;
  core: Core;
  stop(): Promise<void>;
}

export interface DaemonOptions {
  log?: Logger;
  /** With a clock of its own, the caller also decides when time passes, by calling `tick`. */
  clock?: Clock;
}

/** So that the first create is as quick as any other. */
async function prepareDefaultTemplate(core: Core): Promise<void> {
  using lease = core.states.lease();
  prepareSpare(core, await (await findOrigin(core, lease, ADMIN, {})).prepare());
}

function repeat(core: Core, everyMs: number, work: () => Promise<unknown>): void {
  const timer = setInterval(() => work().catch((err: unknown) => core.log.error({ err }, "upkeep failed")), everyMs);
  core.stopping.addEventListener("abort", () => clearInterval(timer));
}

function localUrl({ address, family, port }: AddressInfo): string {
  const host = address === "0.0.0.0" || address === "::" ? "127.0.0.1" : family === "IPv6" ? `[${address}]` : address;
  return `http://${host}:${port}`;
}

/** Resolves once the daemon can create sandboxes. */
export async function startDaemon(settings: Settings, options: DaemonOptions = {}): Promise<Daemon> {
  const { log = pino({ level: settings.logLevel, base: null }), clock = Date } = options;
  const { home, host, port } = settings;
  const lock = await lockHome(home);
  const stopping = new AbortController();
  const core = await openCore({ settings, log, clock, stopping: stopping.signal }).catch((error: unknown) => {
    lock[Symbol.dispose]();
    throw error;
  });
  const apiKey = settings.apiKey ?? (await readAdminKey(home));
  const app = await buildServer(core, apiKey);

  const stop = async (): Promise<void> => {
    stopping.abort(new TorporError("unavailable", "The daemon is stopping."));
    await withdraw(home);
    await app.close();
    if (settings.suspendOnStop)
      await drain(core).catch((err: unknown) => log.error({ err }, "a sandbox was left running"));
    const running = [...core.live.values()].filter(({ vm }) => vm).length;
    if (running) log.info({ running }, "Running sandboxes carry on, and the next daemon adopts them.");
    await closeCore(core);
    lock[Symbol.dispose]();
  };

  try {
    watchSandboxes(core);
    watchEgress(core);
    await recover(core);
    await prepareDefaultTemplate(core).catch(async (err: unknown) => {
      // Sandboxes that exist must stay within reach, if only so that deleting some can free a full disk.
      if (!(await core.store.db.selectFrom("sandboxes").select("id").limit(1).executeTakeFirst())) throw err;
      log.error({ err }, "could not prepare the default template");
    });
    await app
      .listen({ host, port, listenTextResolver: (address) => `Torpor is listening on ${address}` })
      .catch((error: unknown) => {
        throw new Error(`Cannot listen on TORPOR_HOST ${host} and TORPOR_PORT ${port}: ${messageOf(error)}`);
      });
  } catch (error) {
    await stop();
    throw error;
  }
  const url = localUrl(app.server.address() as AddressInfo);
  await announce(home, { url, apiKey });
  if (!options.clock) repeat(core, TICK_MS, () => tick(core));
  repeat(core, UPKEEP_MS, () => Promise.all([core.store.maintain(), pruneEvents(core), pruneIdempotencyKeys(core)]));
  core.states.collector.sweep().catch((err: unknown) => log.warn({ err }, "could not look for leftover files"));
  return { url, apiKey, core, stop };
}
