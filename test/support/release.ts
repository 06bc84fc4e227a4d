import { cpSync } from "node:fs";
import { join } from "node:path";
import { defaultCacheDir, packageRoot } from "../../src/host/paths.ts";
import { run } from "../../src/host/programs.ts";
import { ensurePiece } from "../../src/setup/cache.ts";

/** Builds a commit from this repository's history, once, with the packages that it named. Returns its command. */
export async function buildRelease(commit: string) {
  async function build(dir: string, scratch: string) {
    const archive = join(scratch, "source.tar");
    await run("git", ["archive", "--output", archive, commit], { cwd: packageRoot }).catch((cause) => {
      throw new Error(`This test needs commit ${commit}. In a shallow clone, run git fetch --unshallow.`, { cause });
    });
    await run("tar", ["--extract", "--file", archive, "--directory", dir]);
    await run("npm", ["ci", "--include=dev", "--ignore-scripts", "--prefer-offline", "--no-audit"], { cwd: dir });
    // This checkout's copy is already compiled, which takes minutes.
    const sqlite = "node_modules/better-sqlite3";
    cpSync(join(packageRoot, sqlite), join(dir, sqlite), { recursive: true });
    await run(process.execPath, ["scripts/build.mjs"], { cwd: dir });
  }
  const piece = { kind: "release", title: `commit ${commit}`, inputs: [commit, process.versions.modules], build };
  const cli = join(await ensurePiece(`${defaultCacheDir()}-tools`, piece, () => {}), "dist", "cli.js");
  // Its daemon may be started where there is no network to build its guest with.
  await run(process.execPath, [cli, "setup"], { env: process.env });
  return cli;
}
