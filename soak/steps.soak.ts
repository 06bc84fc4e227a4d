import { describe, expect, test } from "vitest";
import { useFaultyDaemon } from "../test/reliability/support/faults.ts";
import { OPERATIONS } from "../test/reliability/support/operations.ts";

/** 1 tries every step. */
const STRIDE = Number(process.env.SOAK_STRIDE ?? 1);

describe.each([
  ["daemon", "the daemon is killed"],
  ["qemu", "QEMU is killed"],
  ["disk", "the disk fills"],
])("%s: %s", (fault) => {
  const daemon = useFaultyDaemon({ smallDisk: fault === "disk" });

  test.each(Object.keys(OPERATIONS))("at every step of %s", async (name) => {
    const { steps } = await daemon.trial(name, fault, -1);
    // The pause that sets a compaction off has trials of its own.
    const first = name.endsWith("compaction") ? steps.indexOf("reply") : 0;
    let faults = 0;
    for (let at = first; ; at += STRIDE, faults++) {
      const { faulted } = await daemon.trial(name, fault, at).catch((error) => {
        error.message = `Step ${at} of ${steps.join(", ")}: ${error.message}`;
        throw error;
      });
      if (!faulted) break;
    }
    console.log(`${fault}, ${name}: ${faults} faults in ${steps.length - first} steps`);
    expect(faults).toBeGreaterThan(0);
  });
});
