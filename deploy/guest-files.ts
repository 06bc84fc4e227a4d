/**
 * Puts the guest's files into a container image: guest-files GIVEN TARGET [IMAGE...]. What the cache GIVEN has is copied,
 * and the rest is built. It stands apart from the CLI so that its layer is seldom rebuilt.
 */
import { mkdirSync, mkdtempSync, readdirSync, symlinkSync } from "node:fs";
import { dirname, join } from "node:path";
import { run } from "../src/host/programs.ts";
import { ensureAssets } from "../src/setup/assets.ts";
import { builtInNames, ensureImage } from "../src/setup/images.ts";
import { progressTo } from "../src/setup/progress.ts";

const [given = "", target = "", ...images] = process.argv.slice(2);
const progress = progressTo(process.stderr);

// The given cache cannot be written to, and may hold much that this version has no use for.
const cache = mkdtempSync("/var/tmp/cache-");
for (const name of readdirSync(given)) if (name !== "building") symlinkSync(join(given, name), join(cache, name));

const { folders } = await ensureAssets(cache, progress);
for (const name of builtInNames(images)) folders.push(dirname((await ensureImage(cache, name, progress)).disk));
mkdirSync(target, { recursive: true });
await run("cp", ["--recursive", "-H", ...new Set(folders), target]);
