import { once } from "node:events";
import { request } from "node:http";
import { expect, test, vi } from "vitest";
import { listCommands } from "../../src/guest/commands.ts";
import { until } from "../support/api.ts";
import { range } from "../support/checks.ts";
import { useClockedDaemon } from "../support/clocked.ts";

/** How many finished execs a guest keeps. */
const KEPT = 32;
const daemon = useClockedDaemon();

test("execs whose callers left before they began give their places for commands back", async () => {
  const id = await daemon.create();
  const sandbox = daemon.daemon.parts.sandboxes.get(id);
  const uses = vi.spyOn(sandbox, "use");
  // The calls wait for this lock, so that each begins only after its caller has gone.
  await sandbox.lock(async () => {
    const options = { method: "POST", agent: false, headers: { authorization: `Bearer ${daemon.key}` } };
    const calls = range(KEPT + 8).map(() =>
      request(`${daemon.url}/v1/sandboxes/${id}/exec?stream=true`, options).end('{"command":["true"]}'),
    );
    await until(() => uses.mock.calls.length === calls.length);
    // The daemon hangs up in turn once it has noticed.
    for (const { socket } of calls) socket.end();
    await Promise.all(calls.map((call) => once(call, "error")));
  });
  await until(async () => (await daemon.sandbox(id)).awakeBecause.every((reason) => reason !== "command"));
  await until(async () => (await listCommands(sandbox.guest)).every(({ running }) => !running));
  // The next exec forgets those that nothing holds. Asking again and again would hide a leak.
  await daemon.sh(id, ["true"]);
  expect((await listCommands(sandbox.guest)).length).toBeLessThanOrEqual(KEPT + 1);
});
