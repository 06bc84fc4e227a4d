/** A resume on another node beside a local one, with two nodes, PostgreSQL and SeaweedFS on loopback. */

import { print } from "../src/clients/cli/print.ts";
import { until } from "../test/support/api.ts";
import { SECRET_KEY, TestDaemon } from "../test/support/daemon.ts";
import { freePort } from "../test/support/free-port.ts";
import { Postgres, S3 } from "../test/support/servers.ts";
import { summarize, timed } from "./lifecycle/measure.ts";

const RUNS = 11;
const [postgres, s3] = [new Postgres("127.0.0.1"), new S3("127.0.0.1")];
const [here, there] = [new TestDaemon(), new TestDaemon()];
try {
  await Promise.all([postgres.start(), s3.start()]);
  const shared = {
    ...s3.env,
    TORPOR_SECRET_KEY: SECRET_KEY,
    TORPOR_DATABASE_URL: postgres.urlOf(await postgres.createDatabase()),
  };
  for (const node of [here, there]) {
    const port = await freePort();
    await node.start({ ...shared, TORPOR_PORT: `${port}`, TORPOR_NODE_URL: `http://127.0.0.1:${port}` });
  }
  const samples = {
    Pause: [] as number[],
    "Resume on the same node": [] as number[],
    "Resume on another node": [] as number[],
  };
  for (let i = 0; i < RUNS; i++) {
    const { id, nodeId } = await here.post("sandboxes");
    const copied = () => until(async () => (await here.sandbox(id)).replicated);
    samples.Pause.push(await timed(() => here.pause(id)));
    await copied();
    samples["Resume on the same node"].push(await timed(() => here.resume(id)));
    await here.post("nodes/self/drain");
    samples["Resume on another node"].push(await timed(() => there.resume(id)));
    if ((await here.remove(id)).nodeId === nodeId) throw new Error("The sandbox did not move.");
    await here.post("nodes/self/undrain");
  }
  for (const [name, ms] of Object.entries(samples)) print(`${name}: ${summarize(ms).median.toFixed(1)} ms`);
} finally {
  await Promise.all([here, there, postgres, s3].map((server) => server.destroy()));
}
