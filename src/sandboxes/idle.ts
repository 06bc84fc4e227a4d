/** Suspends sandboxes that have no work, and destroys those that cannot be suspended if the backstop is on. */
import { settlesWithin } from "../deadline.ts";
import type { Activity } from "./activity.ts";
import type { Core, Live } from "./core.ts";
import { terminateNow } from "./end.ts";
import { heldUntil } from "./find.ts";
import { pauseNow } from "./pause.ts";
import { checkPulse } from "./vitals.ts";

const FIRST_RETRY_MS = 1000;
const LAST_RETRY_MS = 60_000;
/** The backstop fires only after this many suspends in a row have failed, the last one just before it. */
const FAILURES_BEFORE_BACKSTOP = 2;
const PULSE_WAIT_MS = 500;

export interface IdlePolicy {
  autoSuspendSecs: number;
  /** The backstop. */
  idleTimeoutSecs: number;
}

/** What is due for a sandbox that has been idle for `idleMs`. */
export function dueAction(
  { autoSuspendSecs, idleTimeoutSecs }: IdlePolicy,
  idleMs: number,
  { failures, mayRetry }: { failures: number; mayRetry: boolean },
): "suspend" | "last-try" | "destroy" | undefined {
  const pastBackstop = idleTimeoutSecs > 0 && idleMs >= idleTimeoutSecs * 1000;
  if (autoSuspendSecs === 0) return pastBackstop ? "destroy" : undefined;
  if (pastBackstop && failures >= FAILURES_BEFORE_BACKSTOP - 1) return "last-try";
  return mayRetry && (pastBackstop || idleMs >= autoSuspendSecs * 1000) ? "suspend" : undefined;
}

function dueFor(core: Core, { row, vm }: Live, activity: Activity): ReturnType<typeof dueAction> {
  if (!vm?.alive) return undefined;
  const now = core.clock.now();
  const policy = { autoSuspendSecs: row.autoSuspendSecs, idleTimeoutSecs: core.settings.idleTimeoutSecs };
  return dueAction(policy, activity.idleMs(now, heldUntil(row)), {
    failures: activity.failures,
    mayRetry: now >= activity.retryAt,
  });
}

/** Resolves once what was due has been done. */
export async function actOnIdleness(core: Core, live: Live): Promise<void> {
  const { id } = live.row;
  const activity = core.activities.of(id);
  if (core.queues.busy(id) || !dueFor(core, live, activity)) return;
  await core.queues.run(id, async () => {
    const suspending = new AbortController();
    activity.suspending = suspending;
    try {
      // The guest may have just asked to stay awake.
      await settlesWithin(PULSE_WAIT_MS, checkPulse(core, live));
      const action = dueFor(core, live, activity);
      if (!action || suspending.signal.aborted) return;
      const suspended = action !== "destroy" && (await trySuspend(core, live, activity, suspending.signal));
      if (!suspended && action !== "suspend" && !suspending.signal.aborted) await terminateNow(core, id, "idle");
    } finally {
      activity.suspending = undefined;
    }
  });
}

async function trySuspend(core: Core, { row }: Live, activity: Activity, signal: AbortSignal): Promise<boolean> {
  try {
    await pauseNow(core, row.id, { by: "idle", retire: row.onIdle === "retire", signal });
    return true;
  } catch {
    activity.retryAt = core.clock.now() + Math.min(FIRST_RETRY_MS * 2 ** activity.failures, LAST_RETRY_MS);
    activity.failures++;
    return false;
  }
}
