// Runs before any package is installed, so it may import nothing but Node's own modules.
import { spawnSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";

process.chdir(fileURLToPath(new URL("..", import.meta.url)));

const packagesIn = (lockFile) => JSON.parse(readFileSync(lockFile, "utf8")).packages;

/** npm writes its record of node_modules last, so an interrupted install has none. */
function isInstalled() {
  const record = "node_modules/.package-lock.json";
  if (!existsSync(record)) return false;
  const installed = packagesIn(record);
  return Object.entries(packagesIn("package-lock.json")).every(
    ([path, wanted]) =>
      path === "" || (path in installed ? installed[path].version === wanted.version : wanted.optional),
  );
}

if (!isInstalled()) {
  console.error("Installing npm packages (SQLite may take a minute to compile)");
  const { status } = spawnSync("npm", ["ci", "--include=dev", "--no-audit", "--no-fund"], { stdio: "inherit" });
  if (status !== 0) {
    console.error("npm ci failed. Where SQLite has no prebuilt binary it needs python3, make and g++.");
    process.exit(1);
  }
}
await import("./build.mjs");
