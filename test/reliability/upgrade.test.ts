import { test } from "vitest";
import { useDaemon } from "../support/suite.ts";
import { expectUpgradeToKeepAll } from "./support/upgrade.ts";

const daemon = useDaemon();

test("after the agent and the base image change, each saved sandbox keeps the ones it was saved with", async () => {
  await expectUpgradeToKeepAll(daemon);
});
