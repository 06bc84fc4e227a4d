/**
 * Times exports and imports through each interface, and a backup and a restore.
 * node scripts/run-ts.mjs bench/travel.ts
 */
import { rmSync, statSync } from "node:fs";
import { join } from "node:path";
import { print, table } from "../src/clients/cli/print.ts";
import { Torpor } from "../src/clients/sdk/index.ts";
import { packageRoot } from "../src/host/paths.ts";
import { run } from "../src/host/programs.ts";
import { MIB } from "../src/schema/units.ts";
import { TestDaemon } from "../test/support/daemon.ts";
import { startPythonSdk } from "../test/support/python.ts";
import { timed } from "./lifecycle/measure.ts";

const daemon = new TestDaemon();
const python = await startPythonSdk("sync");
try {
  await daemon.start();
  const endpoint = { url: daemon.url, apiKey: daemon.key };
  const sdks = [new Torpor(endpoint), await python.connect(endpoint)];
  const cli = (...args: string[]) =>
    run(process.execPath, [join(packageRoot, "dist", "cli.cjs"), ...args], { env: daemon.clientEnv });
  const curl = (path: string, ...args: string[]) =>
    run("curl", ["-sf", "--noproxy", "*", "--oauth2-bearer", daemon.key, `${daemon.url}/v1/${path}`, ...args]);
  const [file, backup, restored] = ["export", "backup", "restored"].map((name) => join(daemon.home, "..", name));
  const rows: string[][] = [];

  for (const mebibytes of [0, 300]) {
    const id = await daemon.create();
    await daemon.sh(id, `head -c 1M /dev/urandom >one; yes one | head -${mebibytes} | xargs cat >file`);
    await daemon.pause(id);
    const ways = [
      [
        () => curl(`sandboxes/${id}/export`, "-o", file),
        () => curl("imports", "-X", "POST", "-H", "content-type: application/x-tar", "-T", file),
      ],
      ...sdks.map((sdk) => [async () => (await sdk.get(id)).export(file), () => sdk.import(file)]),
      [() => cli("sandbox", "export", id, file), () => cli("sandbox", "import", file)],
    ];
    const [exports, imports]: string[][] = [[], []];
    for (const [send, receive] of ways) {
      rmSync(file, { force: true });
      exports.push((await timed(send)).toFixed(0));
      imports.push((await timed(receive)).toFixed(0));
      for (const copy of (await daemon.get("sandboxes")).items)
        if (copy.status === "RUNNING") await daemon.remove(copy.id);
    }
    const size = `${Math.round(statSync(file).size / MIB)} MiB`;
    rows.push([`An export of ${size}`, ...exports], [`Its import`, ...imports]);
  }
  const commands = {
    "A backup of both sandboxes": ["backup", backup, "--home", daemon.home],
    "Another, with nothing changed": ["backup", backup, "--home", daemon.home],
    "A restore": ["restore", backup, "--home", restored],
  };
  for (const [name, args] of Object.entries(commands))
    rows.push([name, "", "", "", (await timed(() => cli(...args))).toFixed(0)]);
  const titles = ["ms", "HTTP", "TypeScript", "Python", "CLI"];
  print(table(rows, Object.fromEntries(titles.map((title, i) => [title, (row: string[]) => row[i]]))));
} finally {
  python.stop();
  await daemon.destroy();
}
