// Builds dist/. It is flat, so that every module finds the worker and the package's root by one relative path.
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, readdirSync, readFileSync, renameSync, rmSync, statSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";

const root = fileURLToPath(new URL("..", import.meta.url));
process.chdir(root);

const STAMP = "dist/.inputs";
/** What the command loads only when it is asked for, since it brings in the daemon or large packages. */
const HEAVY = {
  serve: "src/bin/serve.ts",
  setup: "src/bin/setup.ts",
  demo: "src/bin/demo.ts",
  backup: "src/bin/backup.ts",
  bench: "bench/lifecycle/index.ts",
  mcp: "src/clients/mcp/server.ts",
};
const NODE_ENTRIES = { ...HEAVY, worker: "src/engine/memory/worker.ts", "builds-worker": "src/builds/worker.ts" };
const NODE = { outdir: "dist", platform: "node", target: "node20", packages: "external", sourcemap: true };
/** These load a binary, or a file of their own by its path. */
const UNBUNDLED = ["better-sqlite3", "lz4-napi", "pg", "pino", "piscina", "ssh2"];
/** Without the `--`, Node takes an `--env-file` among the command's arguments for its own. */
const SHEBANG = "#!/usr/bin/env -S node --";
const SDK = "src/clients/sdk";
const DASHBOARD = "src/web";

function fingerprint() {
  const sources = ["src", "bench/lifecycle"]
    .flatMap((folder) => readdirSync(folder, { recursive: true }).map((name) => join(folder, name)))
    .filter((path) => !path.endsWith(".test.ts") && statSync(path).isFile());
  const hash = createHash("sha256");
  for (const path of [...sources.sort(), "package.json", "package-lock.json", "tsconfig.json", "scripts/build.mjs"]) {
    hash.update(`${path}\0`).update(readFileSync(path));
  }
  return hash.digest("hex");
}

/** By rename, so that a daemon running from dist/ never reads half a file. */
function publish(path, contents, mode = 0o644) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(`${path}.${process.pid}`, contents, { mode });
  renameSync(`${path}.${process.pid}`, path);
}

async function bundle(options) {
  const { build } = await import("esbuild");
  const { outputFiles } = await build({ absWorkingDir: root, bundle: true, format: "esm", write: false, ...options });
  for (const { path, contents } of outputFiles) publish(path, contents, path.endsWith(".cjs") ? 0o755 : 0o644);
  return outputFiles.map(({ path }) => path);
}

/** One CommonJS file, which Node starts in two thirds of the time that it takes over the same code as modules. */
async function buildCommand() {
  const leaveOutHeavy = (build) =>
    build.onResolve({ filter: /\.ts$/ }, ({ path, resolveDir }) => {
      const name = Object.keys(HEAVY).find((key) => join(root, HEAVY[key]) === join(resolveDir, path));
      return name && { path: `./${name}.js`, external: true };
    });
  await bundle({
    ...NODE,
    entryPoints: { cli: "src/bin/torpor.ts" },
    format: "cjs",
    outExtension: { ".js": ".cjs" },
    banner: {
      js: `${SHEBANG}\n"use strict";\nconst moduleUrl = require("node:url").pathToFileURL(__filename);`,
    },
    alias: { commander: "./node_modules/commander/index.js" },
    footer: { js: `/*! Includes commander.\n${readFileSync("node_modules/commander/LICENSE", "utf8")}*/` },
    define: { "import.meta.url": "moduleUrl.href" },
    plugins: [{ name: "heavy", setup: leaveOutHeavy }],
  });
  const load = 'process.getBuiltinModule("node:module").createRequire(import.meta.url)("./cli.cjs");';
  publish("dist/cli.js", `${SHEBANG}\n${load}\n`, 0o755);
  return join(root, "dist/cli.js");
}

/** Chunks are named by their content, so each build would add to the last one's. */
function removeOldChunks(folder, written) {
  for (const path of readdirSync(folder).map((name) => join(root, folder, name))) {
    if (/\.js(\.map)?$/.test(path) && !written.includes(path)) rmSync(path, { force: true });
  }
}

/** The packages are bundled too, since loading them file by file takes longer than all the rest of the daemon's start. */
async function buildHost() {
  const written = await bundle({
    entryPoints: Object.fromEntries(Object.entries(NODE_ENTRIES).filter(([, path]) => existsSync(path))),
    ...NODE,
    packages: "bundle",
    external: UNBUNDLED,
    // For the packages that are CommonJS.
    banner: { js: 'const require = process.getBuiltinModule("node:module").createRequire(import.meta.url);' },
    splitting: true,
  });
  written.push(await buildCommand());
  removeOldChunks("dist", written);
}

/** dist/client is the SDK as a package of its own, and also what this package exports. */
async function buildClient() {
  const entry = `${SDK}/index.ts`;
  const written = await Promise.all([
    bundle({ ...NODE, outdir: "dist/client", entryPoints: { node: entry }, splitting: true }),
    bundle({ outdir: "dist/client", entryPoints: { web: entry }, platform: "neutral", target: "es2022" }),
  ]);
  removeOldChunks("dist/client", written.flat());
  execFileSync("node_modules/.bin/tsc", ["-p", "tsconfig.build.json"], { stdio: "inherit" });

  const read = (path) => JSON.parse(readFileSync(path, "utf8"));
  const { version, license, engines, exports, dependencies } = read("package.json");
  const { imports, ...about } = read(`${SDK}/package.json`);
  const manifest = {
    ...{ ...about, version, license, engines },
    exports: JSON.parse(JSON.stringify(exports).replaceAll("./dist/client", ".")),
    // Only the types use the last two.
    dependencies: Object.fromEntries(["tar", "zod", "ipaddr.js"].map((name) => [name, dependencies[name]])),
  };
  publish("dist/client/package.json", `${JSON.stringify(manifest, null, 2)}\n`);
  publish("dist/client/LICENSE", readFileSync("LICENSE"));
}

async function buildDashboard() {
  if (!existsSync(`${DASHBOARD}/main.tsx`)) return;
  await bundle({
    entryPoints: [`${DASHBOARD}/main.tsx`],
    outdir: "dist/dashboard",
    target: "es2022",
    jsx: "automatic",
    jsxImportSource: "preact",
    minify: true,
  });
  publish("dist/dashboard/index.html", readFileSync(`${DASHBOARD}/index.html`));
}

const inputs = fingerprint();
if (!existsSync(STAMP) || readFileSync(STAMP, "utf8") !== inputs) {
  mkdirSync("dist", { recursive: true });
  await Promise.all([buildHost(), buildClient(), buildDashboard()]);
  publish(STAMP, inputs);
}
