import { once } from "node:events";
import { setFlagsFromString } from "node:v8";
import { pino } from "pino";
import { startDaemon } from "../node/daemon.ts";
import { signInLink } from "../server/dashboard/routes.ts";
import { refuseNearMisses } from "../settings/near-miss.ts";
import { readSettings } from "../settings/settings.ts";
import { chooseAccel } from "../setup/accel.ts";

/** The figure is that of docs/performance.md. */
const EMULATION_NOTICE = `Real work takes 7 to 11 times as long as on the host, and the isolation is weaker.
Use KVM in production. So far Torpor has been tested with KVM only nested, inside an emulated machine.`;

/** Runs the daemon until it is told to stop. A second signal ends it at once, which loses nothing either. */
export async function runServe(flags: Partial<Record<string, string>>): Promise<void> {
  refuseNearMisses(process.env);
  const settings = readSettings(process.env, flags);
  process.umask(0o077);
  // After a rest, V8 leaves the heap so little room that a transfer's buffers cause a full collection every 10 MB.
  // More room than this fills with the garbage of ordinary calls, which then looks like a leak.
  setFlagsFromString("--heap-growing-percent=100");
  const starting = new AbortController();
  const told = Promise.race(
    ["SIGINT", "SIGTERM", "SIGHUP"].map((name) => once(process, name, { signal: starting.signal })),
  );
  const log = pino({ level: settings.logLevel, base: null });
  // One sandbox's trouble must not take the others' connections down.
  process.on("unhandledRejection", (err) => log.error({ err }, "unhandled rejection"));
  for (;;) {
    const daemon = await startDaemon(settings, { log });
    const { accel, reason } = chooseAccel(settings.accel);
    if (accel === "tcg") console.error(`Sandboxes run under software emulation: ${reason}.\n${EMULATION_NOTICE}`);
    // The link signs in as the admin, and more people may read a cluster's logs or systemd's journal.
    const isLogged = !process.stderr.isTTY && Boolean(settings.databaseUrl ?? process.env.JOURNAL_STREAM);
    console.error(`Dashboard: ${isLogged ? daemon.url : signInLink(daemon.parts, daemon.url)}`);
    if (!(await Promise.race([told, daemon.gaveUp]))) continue;
    starting.abort();
    return daemon.stop();
  }
}
