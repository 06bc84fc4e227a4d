// Runs a TypeScript file of this checkout on any supported Node: node scripts/run-ts.mjs FILE [ARGUMENTS]
import { rmSync } from "node:fs";
import { resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

const [file] = process.argv.splice(2, 1);
const entry = resolve(file);
await import("./build.mjs");
// Inside the package, so that its imports resolve.
const outfile = fileURLToPath(new URL(`../dist/run-${process.pid}.js`, import.meta.url));
const options = { bundle: true, platform: "node", format: "esm", target: "node20", packages: "external" };
await build({ ...options, entryPoints: [entry], outfile, sourcemap: "inline" });
process.on("exit", () => rmSync(outfile, { force: true }));
process.setSourceMapsEnabled(true);
await import(outfile);
