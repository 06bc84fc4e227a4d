/** The timers and the counts that the TCP connections of one session share. */
import type { Card } from "../guest/card.ts";
import type { Channel } from "../guest/channel.ts";
import { type Tcp, TICK_MS, type Wire } from "./tcp.ts";

const ACKNOWLEDGE_MS = 3;

/** Returns a function that adds a connection to the next round. It stays for another if `act` returns true. */
function inRounds(start: (round: () => void) => void, act: (tcp: Tcp) => unknown): (tcp: Tcp) => void {
  let due = new Set<Tcp>();
  const add = (tcp: Tcp): void => {
    if (due.size === 0) start(round);
    due.add(tcp);
  };
  const round = (): void => {
    const all = due;
    due = new Set();
    for (const tcp of all) if (act(tcp)) add(tcp);
  };
  return add;
}

export function wireOf(card: Card, noteUse: Channel["noteUse"]): Wire {
  return {
    card,
    held: { toGuest: 0, fromGuest: 0 },
    noteUse,
    flushSoon: inRounds(setImmediate, (tcp) => tcp.flush()),
    acknowledgeSoon: inRounds(
      (round) => setTimeout(round, ACKNOWLEDGE_MS).unref(),
      (tcp) => tcp.acknowledgeLate(),
    ),
    watch: inRounds(
      // No timer runs for a sandbox that sleeps, and time does not count against a guest that has yet to be given a packet.
      (round) => setTimeout(() => card.whenFree(round), TICK_MS).unref(),
      (tcp) => tcp.tick(),
    ),
  };
}
