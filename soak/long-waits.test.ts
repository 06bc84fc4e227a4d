/** Waits that are too long for every run. The tests have short forms of them. */
import { expect, test } from "vitest";
import { gather } from "../test/support/checks.ts";
import { useDaemon } from "../test/support/suite.ts";
import { pauseBusyGuest } from "../test/support/time.ts";

const LONG = { timeout: 900_000 };
const daemon = useDaemon({ TORPOR_AUTO_SUSPEND_TIMEOUT_SECS: "60" });

test.concurrent("a busy guest that is paused for 90 s notices nothing", LONG, () => pauseBusyGuest(daemon, 90_000));

// Node's own client gives up after five minutes without a byte.
test.concurrent(
  "a command that is silent for over five minutes gives its exit code to every kind of call",
  LONG,
  async () => {
    const id = await daemon.create();
    const command = "sleep 310; exit 7";
    const path = `sandboxes/${id}/commands/${(await daemon.background(id, command)).id}`;
    const lastOf = async (events) => (await gather(events)).at(-1);
    const endings = await Promise.all([
      daemon.exec(id, command),
      daemon.post(`${path}/wait`),
      lastOf(daemon.events("POST", `sandboxes/${id}/exec?stream=true`, { command })),
      lastOf(daemon.events("GET", `${path}/output`)),
    ]);
    expect(endings.map(({ exitCode }) => exitCode)).toEqual([7, 7, 7, 7]);
  },
);
