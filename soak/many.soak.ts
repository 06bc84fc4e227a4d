import { readdirSync, readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, test } from "vitest";
import { audit } from "../test/reliability/support/audit.ts";
import { until } from "../test/support/api.ts";
import { useDaemon } from "../test/support/suite.ts";

const SANDBOXES = Number(process.env.SOAK_SANDBOXES ?? 2000);
const MINUTES = Number(process.env.SOAK_MINUTES ?? 10);
const CLIENTS = 2;
const PERIODS = 10;

const daemon = useDaemon({ TORPOR_AUTO_SUSPEND_TIMEOUT_SECS: "0.2", TORPOR_LOG_LEVEL: "warn" });
const together = (work) => Promise.all(Array.from({ length: CLIENTS }, work));

function footprint() {
  const proc = `/proc/${daemon.process.pid}`;
  const kib = Number(/RssAnon:\s+(\d+)/.exec(readFileSync(`${proc}/status`, "utf8"))[1]);
  return { memoryMiB: Math.round(kib / 1024), descriptors: readdirSync(`${proc}/fd`).length };
}

/** The least of many looks, since both numbers swing with the VMs that are awake and with garbage collection. */
async function lowestOver(ms: number) {
  const looks = [];
  for (const end = Date.now() + ms; Date.now() < end; await sleep(250)) looks.push(footprint());
  const lowest = (key) => Math.min(...looks.map((look) => look[key]));
  return { memoryMiB: lowest("memoryMiB"), descriptors: lowest("descriptors") };
}

async function atRest() {
  await until(() => daemon.query("select 1 from sandboxes where status != 'PAUSED'").length === 0);
  await audit(daemon);
  return lowestOver(2000);
}

test(`${SANDBOXES} sandboxes, woken at random for ${MINUTES} minutes`, async () => {
  const contents = new Map<string, string>();
  const rewrite = async (id: string) => {
    const content = `${id} ${Math.random()}`;
    await daemon.write(id, "own", content);
    contents.set(id, content);
  };
  let made = 0;
  await together(async () => {
    while (made++ < SANDBOXES) await rewrite(await daemon.create());
  });
  const before = await atRest();
  console.log(`at rest: ${JSON.stringify(before)}, ${(daemon.blobBytes() / 2 ** 30).toFixed(1)} GiB on disk`);

  const free = [...contents.keys()];
  const periods = [];
  let visits = 0;
  const visiting = together(async () => {
    while (periods.length < PERIODS) {
      const [id] = free.splice(Math.floor(Math.random() * free.length), 1);
      expect(String(await daemon.read(id, "own"))).toBe(contents.get(id));
      await rewrite(id);
      free.push(id);
      visits++;
    }
  });
  while (periods.length < PERIODS) {
    periods.push(await Promise.race([visiting, lowestOver((MINUTES * 60_000) / PERIODS)]));
    console.log(`${visits} visits: ${JSON.stringify(periods.at(-1))}`);
  }
  await visiting;

  const after = await atRest();
  console.log(`at rest: ${JSON.stringify(after)}`);
  expect(daemon.log).toEqual([]);
  // Worker threads come and go, each with a few descriptors.
  expect(after.descriptors).toBeLessThanOrEqual(before.descriptors + 16);
  expect(periods.at(-1).memoryMiB).toBeLessThan(1.15 * Math.max(...periods.slice(0, 3).map((p) => p.memoryMiB)));
});
