/** Builds the container image, and runs a sandbox in it. It needs root, and no container engine. */
import { mkdtempSync, rmSync } from "node:fs";
import { afterAll, beforeAll, expect, test } from "vitest";
import { run } from "../src/host/programs.ts";
import { readSetting } from "../src/settings/settings.ts";
import { buildImage, removeImage, runInImage } from "./k8s/image.ts";

const scratch = mkdtempSync("/var/tmp/torpor-images-");

/** Set-up has built the guest's files and downloaded npm's packages already, and optimizing SQLite takes over a minute. */
async function shortCuts() {
  const npmCache = String(await run("npm", ["config", "get", "cache"])).trim();
  const cache = readSetting("cacheDir", process.env);
  return [`--build-context=cache=${cache}`, `--volume=${npmCache}:/root/.npm`, "--build-arg=CFLAGS=-O0"];
}

beforeAll(async () => {
  await buildImage(scratch, process.env.SOAK_WHOLE_IMAGE ? [] : await shortCuts());
  return removeImage;
});
afterAll(() => rmSync(scratch, { recursive: true }));

test("the image's own user starts, pauses and resumes a sandbox, with no network", async () => {
  const { checks } = JSON.parse(await runInImage(scratch, ["torpor", "doctor", "--json", "--accel", "tcg"]));
  expect(checks).toContainEqual(expect.objectContaining({ name: "sandbox", status: "ok" }));
});

test("it has the programs that keep a code context's state", async () => {
  expect(await runInImage(scratch, ["ls", "/opt/torpor/agent/contexts"])).toMatch(/\.py$/m);
});
