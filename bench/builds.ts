/**
 * Times builds, ready images and code cells through each interface.
 * node scripts/run-ts.mjs bench/builds.ts [FILES]
 */
import { randomBytes } from "node:crypto";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { print, table } from "../src/clients/cli/print.ts";
import { Torpor } from "../src/clients/sdk/index.ts";
import { packageRoot } from "../src/host/paths.ts";
import { run } from "../src/host/programs.ts";
import { ask, toward } from "../test/ports/support.ts";
import { built } from "../test/support/builds.ts";
import { setUpWith } from "../test/support/built-in.ts";
import { TestDaemon } from "../test/support/daemon.ts";
import { startPythonSdk } from "../test/support/python.ts";
import { sampled, timed } from "./lifecycle/measure.ts";

const [fileCount = 1000] = process.argv.slice(2).map(Number);
const DOCKERFILE = "FROM base\nWORKDIR /app\nRUN python3 -c 'print(1)' > made\nCOPY . .\nRUN ls > listing\n";
const SERVER = { start: "python3 -m http.server 8000", ready: "curl -sf localhost:8000/made" };

const daemon = new TestDaemon();
const python = await startPythonSdk("sync");
try {
  await setUpWith("code-interpreter");
  await daemon.start();
  const endpoint = { url: daemon.url, apiKey: daemon.key };
  const sdks = [new Torpor(endpoint), await python.connect(endpoint)];
  const cli = (...args: string[]) =>
    run(process.execPath, [join(packageRoot, "dist", "cli.cjs"), ...args], { env: daemon.clientEnv });

  const project = join(daemon.home, "..", "project");
  const paths = ["Dockerfile", ...Array.from({ length: fileCount }, (_, i) => `src/${i}`)];
  mkdirSync(join(project, "src"), { recursive: true });
  for (const path of paths) writeFileSync(join(project, path), path === "Dockerfile" ? DOCKERFILE : randomBytes(4000));
  const files = () => Object.fromEntries(paths.map((path) => [path, readFileSync(join(project, path))]));
  const builds = [
    () => built(daemon, "app", DOCKERFILE, { files: files() }),
    ...sdks.map((sdk) => () => sdk.images.build(project, { name: "app" })),
    () => cli("image", "build", project, "--name", "app"),
  ];
  const rows: string[][] = [];
  const add = async (
    name: string,
    runs: number,
    works: (() => Promise<unknown>)[],
    restMs = 200,
    before = () => {},
  ) => {
    const row = [name];
    for (const work of works) {
      before();
      row.push((await sampled(runs, () => timed(work, restMs))).median.toFixed(0));
    }
    rows.push(row);
  };
  await add(`A first build of ${fileCount} files`, 1, builds.slice(0, 1));
  await add("With nothing changed", 3, builds);
  await add("With one file changed", 1, builds, 200, () => writeFileSync(join(project, "src/0"), randomBytes(4000)));

  await built(daemon, "web", DOCKERFILE, { files: files(), ...SERVER });
  const serve = async () => {
    const id = await daemon.create({ image: "web" });
    const { url } = await daemon.post(`sandboxes/${id}/ports`, { port: 8000, public: true });
    await ask(toward(url, "/made"));
    return url;
  };
  const url = await serve();
  await add("A reply from a running server", 11, [() => ask(toward(url, "/made"))]);
  await add("Create a ready image, open its port and get a reply", 5, [serve]);
  await add("The same, 2 s after the last create", 5, [serve], 2000);
  await add("The same, 5 s after the last create", 5, [serve], 5000);

  const create = () => daemon.create({ image: "code-interpreter" });
  const cell = (id: string) => daemon.post(`sandboxes/${id}/code`, { code: "import pandas; 6 * 7" });
  const id = await create();
  const sandboxes = [await sdks[0].get(id), await sdks[1].get(id)];
  await add("Create, and run a cell that imports pandas", 3, [() => create().then(cell)]);
  await add("A later cell", 5, [
    () => cell(id),
    ...sandboxes.map((sandbox) => () => sandbox.runCode("import pandas; 6 * 7")),
    () => cli("sandbox", "code", id, "import pandas; 6 * 7"),
  ]);
  const titles = ["Median, ms", "HTTP", "TypeScript", "Python", "CLI"];
  print(table(rows, Object.fromEntries(titles.map((title, i) => [title, (row: string[]) => row[i]]))));
} finally {
  python.stop();
  await daemon.destroy();
}
