import { setTimeout as sleep } from "node:timers/promises";
import { expect } from "vitest";
import { ROOT } from "./checks.ts";

/** How far the guest's clock is outside the time that asking for it took. */
export async function clockErrorMs(api, id: string) {
  const before = Date.now();
  const guest = Number(await api.sh(id, ["date", "+%s%3N"]));
  return Math.max(before - guest, guest - Date.now(), 0);
}

/** The clock is set during `start`, so a slow machine may leave it behind by as long as that took. */
export async function expectRightClock(api, start: () => Promise<string>) {
  const began = Date.now();
  const id = await start();
  const allowedMs = Math.max(1000, Date.now() - began);
  expect(await clockErrorMs(api, id)).toBeLessThan(allowedMs);
}

/** Pauses a guest that is computing and has a 10 ms timer, and checks that nothing in it noticed. */
export async function pauseBusyGuest(api, pauseMs: number) {
  const id = await api.create();
  await api.sh(id, "dmesg --clear", ROOT);
  await api.background(id, "while :; do :; done");
  const timer = await api.background(id, "while :; do read -t 0.01; echo; done", { openStdin: true });
  const uptimeMs = async () => 1000 * Number.parseFloat(String(await api.read(id, "/proc/uptime")));
  const began = Date.now();
  const before = await uptimeMs();
  await api.pause(id);
  await sleep(pauseMs);
  await expectRightClock(api, async () => (await api.resume(id)).id);

  expect((await uptimeMs()) - before).toBeLessThan(Date.now() - began - pauseMs + 500);
  // A timer that made up for the pause would have fired more often than the running time allows.
  const { outputEnd, running } = await api.get(`sandboxes/${id}/commands/${timer.id}`);
  expect(running).toBe(true);
  expect(outputEnd).toBeLessThan((Date.now() - Date.parse(timer.startedAt) - pauseMs) / 10);
  expect(await api.sh(id, "dmesg", ROOT)).not.toMatch(/lockup|\bstalls?\b|hung task|blocked for more|Call Trace/i);
  await api.remove(id);
}
