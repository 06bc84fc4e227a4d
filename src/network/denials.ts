import type { Denial } from "./gate.ts";

/** Per sandbox. Events are kept in one log, which a single guest must not be able to flush. */
export const MAX_DENIALS_A_MINUTE = 60;
const MINUTE_MS = 60_000;
/** A lookup is several queries, and programs retry. */
const REPEAT_MS = 5000;

export type DenialDetail = Record<string, string | number>;

/** Decides which of a sandbox's denials become events. */
export class DenialLimit {
  #recent: { key: string; at: number }[] = [];
  #omitted = 0;

  /** The event's detail, whose `omitted` counts those that the limit has dropped since the last event. */
  admit({ cause, ...denial }: Denial, now: number): DenialDetail | undefined {
    const detail = Object.fromEntries(Object.entries(denial).filter(([, value]) => value)) as DenialDetail;
    const key = JSON.stringify([cause, detail]);
    this.#recent = this.#recent.filter(({ at }) => now - at < MINUTE_MS);
    if (this.#recent.some((each) => each.key === key && now - each.at < REPEAT_MS)) return undefined;
    if (this.#recent.length >= MAX_DENIALS_A_MINUTE) {
      this.#omitted++;
      return undefined;
    }
    this.#recent.push({ key, at: now });
    if (this.#omitted > 0) detail.omitted = this.#omitted;
    this.#omitted = 0;
    return detail;
  }
}
