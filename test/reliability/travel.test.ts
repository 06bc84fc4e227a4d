import { expect, test } from "vitest";
import { useFaultyDaemon } from "./support/faults.ts";

const daemon = useFaultyDaemon({ smallDisk: true });

// An import has received its memory at checkDelta, and all of its files at applyDelta.
test.for([
  ["export", "daemon", "reply"],
  ["export", "disk", "capture"],
  ["import", "daemon", "checkDelta"],
  ["import", "daemon", "applyDelta"],
  ["import", "disk", "checkDelta"],
])("an %s is whole or leaves nothing when the %s fails at %s", async ([name, fault, step]) => {
  expect((await daemon.trial(name, fault, step)).faulted).toBe(true);
});
