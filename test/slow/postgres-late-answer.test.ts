import { once } from "node:events";
import { connect, createServer } from "node:net";
import { afterAll, beforeAll, expect, test } from "vitest";
import { until } from "../support/api.ts";
import { SECRET_KEY, TestDaemon } from "../support/daemon.ts";
import { Postgres } from "../support/servers.ts";

const NAME = "late-answer";
const daemon = new TestDaemon();
/** The relay holds back the answer to one query that names the sandbox, after letting `skip` of them by. */
let late: { skip: number; deliver?: () => void };

const relay = createServer({ noDelay: true }, (near) => {
  const far = connect({ port: daemon.postgres.port, host: "127.0.0.1", noDelay: true });
  let isLate = false;
  near.on("error", () => {}).on("close", () => far.destroy());
  far.on("error", () => {}).on("close", () => near.destroy());
  near.on("data", (query) => {
    isLate ||= query.includes(NAME) && late !== undefined && late.skip-- === 0;
    far.write(query);
  });
  far.on("data", (answer) => {
    if (!isLate) return near.write(answer);
    isLate = false;
    far.pause();
    late.deliver = () => near.write(answer, () => far.resume());
  });
});

beforeAll(async () => {
  daemon.postgres = await new Postgres("127.0.0.1").start();
  await once(relay.listen(0, "127.0.0.1"), "listening");
  await daemon.start({
    TORPOR_DATABASE_URL: `postgres://torpor@127.0.0.1:${relay.address().port}/postgres`,
    TORPOR_NODE_URL: "http://127.0.0.1",
    TORPOR_SECRET_KEY: SECRET_KEY,
    TORPOR_LEASE_SECS: "600",
  });
});
afterAll(() => daemon.destroy().finally(() => relay.close()));

test("a resume is not dropped if a pause ends while the database's answer to it is on its way", async () => {
  const id = await daemon.create({ name: NAME, autoSuspendSecs: 0 });
  // Each query that the call makes is the late one in turn, until a call has none left.
  for (let skip = 0, wasLate = true; wasLate; skip++) {
    const qemu = daemon.pidOf(id);
    process.kill(qemu, "SIGSTOP");
    const pausing = daemon.pause(id);
    await until(async () => (await daemon.sandbox(id)).transition === "pausing");
    late = { skip };
    let isAccepted = false;
    const resuming = daemon.post(`sandboxes/${NAME}/resume`).finally(() => (isAccepted = true));
    await until(() => isAccepted || late.deliver);
    const { deliver } = late;
    [late, wasLate] = [undefined, deliver !== undefined];
    expect(wasLate || skip > 0).toBe(true);

    process.kill(qemu, "SIGCONT");
    await pausing;
    deliver?.();
    await resuming;
    await daemon.reaches(id, "RUNNING");
  }
});
