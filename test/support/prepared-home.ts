/** A first start copies the base disk and boots a kernel, which takes longer than most test files. So it is done once. */
import { hash } from "node:crypto";
import { cpSync, mkdirSync, readdirSync, readFileSync, rmSync, statSync, utimesSync } from "node:fs";
import { basename, join } from "node:path";
import { defaultCacheDir, packageRoot } from "../../src/host/paths.ts";
import { run } from "../../src/host/programs.ts";
import { readSetting } from "../../src/settings/settings.ts";
import { ensureAssets } from "../../src/setup/assets.ts";
import { ensurePiece } from "../../src/setup/cache.ts";

const PREPARED_HOMES = `${defaultCacheDir()}-test-homes`;
const KEEP_UNUSED_MS = 30 * 60_000;
/** What a first start writes does not depend on these folders. */
const UNRELATED = /^\.\.\/(bench|src\/(bin|clients|server))\/|\/node_modules\//;
/** A daemon never writes to a file in these folders, so homes can share them. */
const IMMUTABLE = ["blobs", "boot"];

/** The sources that dist/ was built from, which may be older than those in src/. */
function builtSources() {
  const dist = join(packageRoot, "dist");
  const maps = readdirSync(dist).filter((name) => name.endsWith(".js.map"));
  return maps
    .map((name) => JSON.parse(readFileSync(join(dist, name), "utf8")))
    .flatMap(({ sources, sourcesContent }) => sourcesContent.filter((_, i) => !UNRELATED.test(sources[i])))
    .map((text) => hash("sha256", text))
    .sort();
}

function removeUnused() {
  for (const name of readdirSync(PREPARED_HOMES).filter((name) => name.startsWith("home-"))) {
    const path = join(PREPARED_HOMES, name);
    const usedAt = statSync(path, { throwIfNoEntry: false })?.mtimeMs;
    if (Date.now() - usedAt > KEEP_UNUSED_MS) rmSync(path, { recursive: true, force: true });
  }
}

/** Makes `home` what a first start leaves. `startAndStop` runs a daemon on the empty home that it is given. */
export async function clonePreparedHome(home: string, startAndStop: (home: string) => Promise<void>) {
  const { bootId, baseId } = await ensureAssets(readSetting("cacheDir", process.env), () => {});
  const inputs = [bootId, baseId, process.env.TORPOR_ACCEL, builtSources()];
  const piece = { kind: "home", title: "a home for tests", inputs, build: startAndStop };
  const prepared = await ensurePiece(PREPARED_HOMES, piece, () => {});
  utimesSync(prepared, new Date(), new Date());
  removeUnused();

  mkdirSync(home);
  cpSync(prepared, home, { recursive: true, filter: (path) => ![...IMMUTABLE, "api-key"].includes(basename(path)) });
  const link = statSync(prepared).dev === statSync(home).dev ? ["--link"] : [];
  await run("cp", ["--archive", ...link, ...IMMUTABLE.map((name) => join(prepared, name)), home]);
}
