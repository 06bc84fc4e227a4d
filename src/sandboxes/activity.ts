/** What keeps each sandbox awake, and since when nothing has. */
import type { AwakeReason } from "../schema/sandboxes.ts";

/** How long after bytes have moved `awakeBecause` still says so. */
const TRAFFIC_SHOWN_MS = 1000;

export class Activity {
  /** When it was last in use. */
  usedAt: number;
  trafficAt = 0;
  /** How many samples in a row have found its CPUs busy. */
  busySamples = 0;
  /** At the last sample, at most what a pause would write. */
  unsavedBytes = 0;
  /** From the guest's keep-awake file. */
  guestHoldUntil = 0;
  /** Suspends that have failed since it was last in use. */
  failures = 0;
  retryAt = 0;
  /** Aborted by any use, while a suspend is being written. */
  suspending: AbortController | undefined;
  readonly holds = new Set<{ reason: AwakeReason }>();

  constructor(now: number) {
    this.usedAt = now;
  }

  touch(now: number): void {
    this.usedAt = Math.max(this.usedAt, now);
    this.failures = 0;
    this.retryAt = 0;
    this.suspending?.abort();
  }

  /** `heldUntil` is the end of the latest hold taken through the API. */
  reasons(now: number, heldUntil: number): AwakeReason[] {
    const reasons = new Set([...this.holds].map(({ reason }) => reason));
    if (this.busySamples > 0) reasons.add("cpu");
    if (heldUntil > now) reasons.add("hold");
    if (this.guestHoldUntil > now) reasons.add("guest_hold");
    if (reasons.size === 0 && now - this.trafficAt < TRAFFIC_SHOWN_MS) reasons.add("traffic");
    return [...reasons];
  }

  /** Zero while anything keeps it awake. */
  idleMs(now: number, heldUntil: number): number {
    if (this.holds.size > 0 || this.busySamples > 0) return 0;
    return Math.max(0, now - Math.max(this.usedAt, heldUntil, this.guestHoldUntil));
  }
}

export class Activities {
  readonly #byId = new Map<string, Activity>();
  readonly #now: () => number;

  constructor(now: () => number) {
    this.#now = now;
  }

  peek(id: string): Activity | undefined {
    return this.#byId.get(id);
  }

  of(id: string): Activity {
    const activity = this.#byId.get(id) ?? new Activity(this.#now());
    this.#byId.set(id, activity);
    return activity;
  }

  /** Keeps the sandbox awake until disposed. The idle count starts then. */
  hold(id: string, reason: AwakeReason): Disposable {
    const activity = this.of(id);
    const hold = { reason };
    activity.holds.add(hold);
    activity.touch(this.#now());
    return {
      [Symbol.dispose]: () => {
        if (activity.holds.delete(hold)) activity.touch(this.#now());
      },
    };
  }

  total(measure: (activity: Activity) => number): number {
    return [...this.#byId.values()].reduce((sum, activity) => sum + measure(activity), 0);
  }

  /** A sleeping sandbox needs no entry. */
  forgetUnless(wanted: (id: string) => boolean): void {
    for (const [id, { holds }] of this.#byId) if (holds.size === 0 && !wanted(id)) this.#byId.delete(id);
  }
}
