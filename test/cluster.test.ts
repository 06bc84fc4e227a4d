import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { get } from "node:http";
import { connect } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { DeleteObjectCommand, PutObjectCommand } from "@aws-sdk/client-s3";
import { afterAll, afterEach, beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { run } from "../src/host/programs.ts";
import { openPostgres } from "../src/store/postgres.ts";
import { sharedValue } from "../src/store/store.ts";
import { openVault } from "../src/store/vault.ts";
import { until } from "./support/api.ts";
import { launchBrowser } from "./support/browser.ts";
import { makeCertificate } from "./support/certificates.ts";
import { count, startCounter, TestCluster } from "./support/cluster.ts";
import { CLI, SECRET_KEY } from "./support/daemon.ts";
import { e2b, pointAt } from "./support/e2b.ts";
import { ensurePackages } from "./support/packages.ts";

const cluster = new TestCluster({ TORPOR_LEASE_SECS: "12" });
const certificates = mkdtempSync(join(tmpdir(), "torpor-cluster-"));
let a, b, c;
let fromSingleMachine;

const replicated = (id) => until(async () => (await a.sandbox(id)).replicated);
const snapshotsOf = async (id) => (await a.get(`snapshots?sourceSandboxId=${id}`)).items;
const stateOf = async (id) =>
  JSON.parse((await cluster.query("select manifest from states where holder = $1", id))[0].manifest);
const isStopped = (pid) => /^State:\s+T/m.test(readFileSync(`/proc/${pid}/status`, "utf8"));

async function pidOf(node, id) {
  const [{ vmId }] = await cluster.query(`select "vmId" from sandboxes where id = $1`, id);
  return node.vms().find((vm) => vm.id === vmId).pid;
}

/** A sandbox on this node whose counter has said 1. */
async function counting(node, body = {}) {
  await cluster.nodeBecomes(node, "READY");
  const { id, nodeId } = await node.post("sandboxes", body);
  expect(nodeId).toBe(node.id);
  await startCounter(node, id);
  expect(await count(node, id)).toBe(1);
  return id;
}

beforeAll(async () => {
  await cluster.start();
  a = await cluster.addMachine();
  await a.start();
  const { apiKey } = await a.post("accounts", { name: "early" });
  const [running, paused] = [await a.create(), await a.as(apiKey).create({ name: "sleeper" })];
  for (const id of [running, paused]) await startCounter(a, id).then(() => count(a, id));
  await a.pause(paused);
  fromSingleMachine = { running, paused, apiKey };
  await a.stop();
  await cluster.join(a);
  // A file that a cached VM has open is not evicted.
  b = await cluster.join(await cluster.addMachine({ TORPOR_EVICT_AFTER_SECS: "1", TORPOR_WARM_CACHE_MIB: "0" }));
  const { certFile, keyFile } = await makeCertificate(certificates, "node", ["localhost"]);
  const tls = { TORPOR_TLS_CERT: certFile, TORPOR_TLS_KEY: keyFile, TORPOR_TLS_PORT: "8443" };
  c = await cluster.join(await cluster.addMachine({ TORPOR_MAX_MEMORY_MIB: "16384", ...tls }));
});
afterAll(() => cluster.destroy().finally(() => rmSync(certificates, { recursive: true })));
afterEach(async () => {
  cluster.setS3Reachable(true);
  for (const { id } of (await a.get("sandboxes")).items) await a.remove(id);
});

/** Calls from inside the one node that serves HTTPS. */
async function curlAtC(...args) {
  await ensurePackages(["curl"]);
  const [program, ...inside] = c.host.command;
  return `${await run(program, [...inside, "curl", "-skf", "--noproxy", "*", "-H", `x-api-key: ${b.key}`, ...args])}`;
}

describe("three nodes", () => {
  test("a single machine's home moves in with its running and paused sandboxes, keys and usage", async () => {
    const { running, paused, apiKey } = fromSingleMachine;
    expect(await count(b, running)).toBe(2);
    await c.as(apiKey).resume("Sleeper");
    expect(await count(c.as(apiKey), paused)).toBe(2);
    expect((await b.as(apiKey).get("usage")).pausedSecs).toBeGreaterThan(0);
    expect((await b.get(`events?sandboxId=${paused}`)).items.map(({ type }) => type)).toEqual([
      "sandbox.created",
      "sandbox.paused",
      "sandbox.resumed",
    ]);
  });

  test("any node serves commands, streams and files of a sandbox on another", async () => {
    const id = await counting(a, { name: "Far away" });
    const bytes = randomBytes(3 << 20);
    await b.write(encodeURIComponent("far away"), "data", bytes);
    expect((await c.read(id, "data")).equals(bytes)).toBe(true);
    const seen = [];
    for await (const event of b.events("POST", `sandboxes/${id}/exec?stream`, { command: "echo one; exit 3" }))
      seen.push(event);
    expect(seen).toMatchObject([{ type: "start" }, { data: Buffer.from("one\n") }, { exitCode: 3 }]);
    await expect(b.as("wrong").exec(id, "true")).rejects.toMatchObject({ status: 401 });
    const { base } = (await stateOf(id)).memory;
    expect(
      (
        await a.fetch("GET", `/link/blobs/${base.id}/0`, undefined, {
          headers: { "x-torpor-link": `1.${Date.now()}.guess` },
        })
      ).status,
    ).toBe(404);
    // Another node does not sign a stranger's request for a file, nor pass on a header that Node would throw at.
    const statusOf = async (path, headers) =>
      (await once(get(b.url + path, { headers }), "response"))[0].resume().statusCode;
    expect(await statusOf(`/link/blobs/${base.id}/0`, { "e2b-sandbox-id": id })).toBe(501);
    const raw = connect(Number(new URL(b.url).port), "127.0.0.1");
    raw.write(`GET /v1/sandboxes/${id}/commands HTTP/1.1\r\nhost: b\r\ntrailer: x\r\n\r\n`);
    expect(String(await once(raw, "data"))).toMatch(/^HTTP\/1.1 401/);
    raw.destroy();
    expect(await c.pause(id).then(() => b.resume(id))).toMatchObject({ status: "RUNNING", nodeId: a.id });
  });

  test("any node serves a sandbox's ports and SSH", async () => {
    const id = await counting(a);
    await a.write(id, "page", "served");
    await a.background(id, "python3 -m http.server 8000");
    const url = new URL((await b.post(`sandboxes/${id}/ports`, { port: 8000, public: true })).url);
    const page = () =>
      once(get(`${c.url}/page`, { headers: { host: url.host } }), "response").then(([response]) => text(response));
    await expect.poll(page, { timeout: 60_000 }).toBe("served");
    await ensurePackages(["openssh-client"]);
    const said = await run(process.execPath, [CLI, "sandbox", "ssh", id, "hostname"], {
      env: { ...process.env, ...b.clientEnv },
    });
    expect(String(said).trim()).toBe(id);
  });

  test("the URL for a build's files has the scheme that E2B's client used, though another node has the build", async () => {
    const curl = async (...args) => JSON.parse(await curlAtC(...args));
    const { buildID } = await curl("--json", '{"name":"far"}', `${b.clusterEnv.TORPOR_NODE_URL}/v3/templates`);
    onTestFinished(() => b.post(`builds/${buildID}/cancel`));
    const originFor = async (origin, ...more) =>
      new URL((await curl(...more, `${origin}/templates/far/files/abc`)).url).origin;
    const [secure, plain] = ["https://127.0.0.1:8443", c.clusterEnv.TORPOR_NODE_URL];
    expect([await originFor(secure), await originFor(plain)]).toEqual([secure, plain]);
    expect(await originFor(plain, "-H", "x-forwarded-proto: HTTPS, http")).toBe(plain.replace("http", "https"));
  });

  test("a caller that uses HTTPS gets a port's HTTPS URL and a secure cookie, though another node has the sandbox", async () => {
    const id = await counting(a);
    await a.write(id, "page", "served");
    await a.background(id, "python3 -m http.server 8000");
    await until(async () => (await a.exec(id, "curl -sf localhost:8000/page")).exitCode === 0);
    const open = async (origin, ...more) => {
      const route = `${origin}/v1/sandboxes/${id}/ports`;
      const headers = ["-H", `authorization: Bearer ${b.key}`, ...more];
      return new URL(JSON.parse(await curlAtC(...headers, "--json", '{"port":8000}', route)).url);
    };
    const url = await open("https://localhost:8443");
    expect(url.origin).toBe(`https://8000-${id}.localhost:8443`);
    const answer = await curlAtC("-i", `${url.origin}/page${url.search}`);
    expect(answer).toMatch(/^set-cookie: __Host-.*; Secure\r$/im);
    const forged = ["-H", `x-torpor-link: 1.${Date.now()}.1.guess`];
    expect((await open(c.clusterEnv.TORPOR_NODE_URL, ...forged)).protocol).toBe("http:");
  });

  test("E2B's client reaches, through any node, a sandbox that moves between them", async () => {
    pointAt(b);
    const made = await e2b.Sandbox.create();
    const { nodeId } = await a.sandbox(made.sandboxId);
    await startCounter(a, made.sandboxId);
    const ask = async ({ commands }) => (await commands.run("echo > /tmp/ask; cat /tmp/answer")).stdout;
    expect(await ask(made)).toBe("1\n");
    await made.pause();

    pointAt([a, c].find(({ id }) => id !== nodeId));
    await a.post(`nodes/${nodeId}/drain`);
    await e2b.Sandbox.connect(made.sandboxId).finally(() => a.post(`nodes/${nodeId}/undrain`));
    const owner = (await a.sandbox(made.sandboxId)).nodeId;
    expect(owner).not.toBe(nodeId);
    pointAt([a, b, c].find(({ id }) => id !== owner));
    const moved = await e2b.Sandbox.connect(made.sandboxId);
    expect(await ask(moved)).toBe("2\n");
    await moved.files.write("note", "from afar");
    expect(await (await fetch(await moved.downloadUrl("note"))).text()).toBe("from afar");
    await moved.kill();
    expect((await a.sandbox(made.sandboxId)).status).toBe("TERMINATED");
  });

  test("one node's dashboard lists, opens and pauses a sandbox on another", async () => {
    const id = await counting(a, { name: "elsewhere" });
    const browser = await launchBrowser();
    onTestFinished(() => browser.close());
    const page = await browser.newPage();
    page.setDefaultTimeout(90_000);
    await page.goto(b.url);
    await page.getByLabel("API key").fill(b.key);
    await page.keyboard.press("Enter");
    await page.getByRole("link", { name: "elsewhere" }).click();
    await page.getByRole("button", { name: "Open terminal" }).click();
    await page.locator(".xterm-rows").getByText("$").first().waitFor();
    await page.keyboard.type("echo > /tmp/ask; echo count=$(cat /tmp/answer)\n");
    await page.locator(".xterm-rows").getByText("count=2").waitFor();
    await page.getByRole("button", { name: "Pause", exact: true }).click();
    expect(await a.reaches(id, "PAUSED")).toMatchObject({ nodeId: a.id, pausedBy: "user" });
  });

  test("an account's limit and bill hold across nodes, and a key makes one sandbox whichever node it reaches", async () => {
    const { apiKey } = await a.post("accounts", { name: "team", limits: { activeSandboxes: 2 } });
    const made = await Promise.allSettled([a, b, c, a, b, c].map((node) => node.as(apiKey).create()));
    expect(made.map(({ reason }) => reason?.code ?? "made").sort()).toEqual([
      ...Array(4).fill("limit_exceeded"),
      "made",
      "made",
    ]);
    for (const { value } of made) if (value) await b.remove(value);
    const usages = await Promise.all([a, b, c].map((node) => node.as(apiKey).get("usage?groupBy=sandbox")));
    expect(new Set(usages.map(({ cost }) => cost)).size).toBe(1);
    expect(usages[0].groups).toHaveLength(2);

    const create = (node) => node.call("POST", "sandboxes", {}, { headers: { "idempotency-key": "once" } });
    expect((await create(a)).id).toBe((await create(b)).id);
  });

  test("snapshots, checkpoints, images and volumes work from every node, even before S3 has them", async () => {
    cluster.setS3Reachable(false);
    await a.post("volumes", { name: "shared", sizeGiB: 1 });
    const writer = await a.create({ volumes: [{ name: "shared", path: "/data" }] });
    await a.sh(writer, "echo kept > /data/note");
    await a.remove(writer);
    const source = await counting(a);
    await a.write(source, "file", "mine");
    const snapshot = await a.post(`sandboxes/${source}/snapshots`);
    const checkpoint = await a.post(`sandboxes/${source}/checkpoints`);
    await b.post("images", { name: "warm", snapshotId: snapshot.id });

    const copy = await b.post("sandboxes", { snapshotId: snapshot.id });
    expect([copy.nodeId, await count(b, copy.id)]).toEqual([b.id, 2]);
    expect(await count(c, await c.create({ image: "warm" }))).toBe(2);
    const restored = await c.create({ checkpointId: checkpoint.id, volumes: [{ name: "shared", path: "/data" }] });
    expect(await c.sh(restored, "cat file /data/note")).toBe("minekept");
  });

  test("copies are made once, evicted when cold, checked when fetched, and collected when unwanted", async () => {
    const [id, doomed] = [await counting(b), await counting(b)];
    for (const each of [id, doomed]) await b.pause(each).then(() => replicated(each));
    const [{ memory }, damaged] = [await stateOf(id), (await stateOf(doomed)).memory.delta];
    const keys = await cluster.s3.keys();
    expect(keys.filter((key) => key.startsWith(memory.base.id))).toHaveLength(1);
    await until(() => [memory.delta, damaged].every((blob) => !existsSync(join(b.home, "blobs", blob.id))));

    await b.resume(id);
    expect(await count(b, id)).toBe(2);
    const Key = keys.find((key) => key.startsWith(damaged.id));
    await cluster.s3.send(new PutObjectCommand({ Bucket: "torpor", Key, Body: randomBytes(damaged.size) }));
    await expect(b.resume(doomed)).rejects.toMatchObject({ code: "state_damaged" });

    await b.remove(id);
    await until(async () => !(await cluster.s3.keys()).some((key) => key.startsWith(memory.delta.id)));
  });

  test("a drained node's sandboxes wake elsewhere, and it gets no new ones", async () => {
    const [id, tireless] = [await counting(b), await counting(b, { autoSuspendSecs: 0 })];
    await until(async () => (await b.sandbox(id)).awakeBecause.length === 0);
    expect(await a.post(`nodes/${b.id}/drain`)).toMatchObject({ id: b.id, status: "DRAINING", running: 0 });
    expect(await a.sandbox(id)).toMatchObject({ status: "PAUSED", pausedBy: "drain", replicated: true, nodeId: b.id });
    expect(await count(b, id)).toBe(2);
    expect((await a.sandbox(id)).nodeId).not.toBe(b.id);
    expect((await a.reaches(tireless, "RUNNING")).nodeId).not.toBe(b.id);
    expect((await b.post("sandboxes")).nodeId).not.toBe(b.id);
    await a.post(`nodes/${b.id}/undrain`);
  });

  test("a sandbox that comes back from another node does not get its old session", async () => {
    const id = await counting(b);
    const terminal = await b.background(id, "cat", { pty: { cols: 80, rows: 24 } });
    const watching = b.events("GET", `sandboxes/${id}/commands/${terminal.id}/output`);
    await watching.next();
    await until(async () => (await b.sandbox(id)).awakeBecause.length === 0);
    for (const [from, to, expected] of [
      [b, a, 2],
      [a, b, 3],
    ]) {
      await a.post(`nodes/${from.id}/drain`);
      expect([await count(to, id), (await a.sandbox(id)).nodeId]).toEqual([expected, to.id]);
      await a.post(`nodes/${from.id}/undrain`);
      await until(async () => (await to.sandbox(id)).awakeBecause.length === 0);
    }
    expect((await watching.next()).value).toMatchObject({ type: "error" });
  });

  test("a drain copies a state that was handed over before it reached S3", async () => {
    const id = await counting(c);
    cluster.setS3Reachable(false);
    await c.pause(id);
    // As a handover whose new owner has not fetched anything, and cannot.
    await cluster.query(`update states set "nodeId" = 'elsewhere' where holder = $1`, id);
    const { delta } = (await stateOf(id)).memory;
    await expect(a.post(`nodes/${c.id}/drain`)).rejects.toMatchObject({ code: "unavailable" });
    cluster.setS3Reachable(true);
    await a.post(`nodes/${c.id}/drain`);
    expect((await cluster.s3.keys()).filter((key) => key.startsWith(delta.id))).toHaveLength(1);
    await a.post(`nodes/${c.id}/undrain`);
  });

  test("compaction never makes a state that is in S3 depend on a file that is not", async () => {
    const id = await counting(a);
    await a.sh(id, "head -c 24M /dev/urandom > /dev/shm/held");
    await a.pause(id).then(() => replicated(id));
    const before = await stateOf(id);
    cluster.setS3Reachable(false);
    // Enough forks that their delta is folded into a memory file.
    const { items } = await a.post(`sandboxes/${id}/fork`, { count: 6 });
    expect((await stateOf(items[0].id)).memory.base.id).not.toBe(before.memory.base.id);
    expect([await stateOf(id), (await a.sandbox(id)).replicated]).toEqual([before, true]);
  });

  test("a copy that the bucket has lost is made again rather than trusted", async () => {
    const id = await counting(b, { autoSuspendSecs: 0 });
    await b.write(id, "file", "mine");
    await b.pause(id).then(() => replicated(id));
    // While it runs, its files are not evicted.
    await b.resume(id);
    const layer = (await stateOf(id)).disks[0].layers.at(-1);
    const copies = async () => (await cluster.s3.keys()).filter((key) => key.startsWith(layer.id));
    await cluster.s3.send(new DeleteObjectCommand({ Bucket: "torpor", Key: (await copies())[0] }));
    await b.pause(id);
    await until(() => !existsSync(join(b.home, "blobs", layer.id)));
    expect(await copies()).toHaveLength(1);
    await b.resume(id);
    expect(await b.sh(id, "cat file")).toBe("mine");
  });

  test("a full node passes creates and resumes to one that has room", async () => {
    const id = await counting(c);
    await c.pause(id);
    // As if a large sandbox ran there.
    const filler = await counting(c, { autoSuspendSecs: 0 });
    await cluster.query(`update sandboxes set "memoryMiB" = 16000 where id = $1`, filler);
    expect((await c.post("sandboxes")).nodeId).not.toBe(c.id);
    expect((await c.resume(id)).nodeId).not.toBe(c.id);
    expect(await count(c, id)).toBe(2);
  });

  test("a database crash and an S3 outage under load lose nothing", async () => {
    const ids = [await counting(a), await counting(b), await counting(c)];
    let loaded = true;
    const retrying = (call) =>
      until(() => call().catch((error) => (error.code === "unavailable" ? false : Promise.reject(error))));
    const load = ids.map(async (id, i) => {
      const node = [b, c, a][i];
      let expected = 2;
      for (; loaded; expected++) {
        await retrying(() => node.pause(id));
        await retrying(() => node.resume(id));
        expect(await retrying(() => count(node, id))).toBe(expected);
      }
      return expected;
    });
    const cycles = async () =>
      Number((await cluster.query("select count(*) from events where type = 'sandbox.resumed'"))[0].count);
    const moreCycles = async () => {
      const before = await cycles();
      await until(async () => (await cycles()) >= before + 3);
    };
    await moreCycles();
    cluster.setS3Reachable(false);
    for (let crash = 0; crash < 3; crash++) {
      await cluster.postgres.stop();
      await cluster.postgres.start();
      await moreCycles();
    }
    loaded = false;
    for (const last of await Promise.all(load)) expect(last).toBeGreaterThan(2);
    expect(await a.pause(ids[0])).toMatchObject({ replicated: false });
    cluster.setS3Reachable(true);
    await replicated(ids[0]);
  });

  test("when the database is away for longer than a lease, VMs stop, and then all carry on", async () => {
    const id = await counting(b);
    const pid = await pidOf(b, id);
    await cluster.postgres.stop();
    const stoppedAt = Date.now();
    await until(() => isStopped(pid) && Date.now() - stoppedAt > 13_000);
    await cluster.postgres.start();
    for (const node of [a, b, c]) await cluster.nodeBecomes(node, "READY");
    expect([await count(a, id), await pidOf(b, id)]).toEqual([2, pid]);
  });

  test("a node that is cut off stops its VMs before it is lost, and keeps them as snapshots when it returns", async () => {
    const id = await counting(c);
    const pid = await pidOf(c, id);
    await c.host.cutOff();
    await until(() => isStopped(pid));
    expect((await cluster.query("select status from nodes where id = $1", c.id))[0].status).toBe("READY");
    await cluster.nodeBecomes(c, "LOST");
    expect(await a.sandbox(id)).toMatchObject({ status: "TERMINATED", terminatedBy: "node_lost" });
    expect(isStopped(pid)).toBe(true);

    await c.host.reconnect();
    await cluster.nodeBecomes(c, "READY");
    const [snapshot, ...others] = await snapshotsOf(id);
    expect([snapshot.kind, others]).toEqual(["node_lost", []]);
    expect(await count(a, await a.create({ snapshotId: snapshot.id }))).toBe(2);
    expect(c.vms().map((vm) => vm.pid)).not.toContain(pid);
  });

  test("a killed node's copied sandboxes resume elsewhere, and the others end without being rolled back", async () => {
    const [copied, ahead] = [await counting(c), await counting(c)];
    for (const id of [copied, ahead]) await c.pause(id).then(() => replicated(id));
    cluster.setS3Reachable(false);
    await c.resume(ahead);
    expect(await count(c, ahead)).toBe(2);
    await c.pause(ahead);
    await c.stop("SIGKILL");
    cluster.setS3Reachable(true);
    expect(await a.sandbox(copied)).toMatchObject({ status: "PAUSED" });
    await expect(a.resume(copied)).rejects.toMatchObject({ code: "unavailable" });

    await cluster.nodeBecomes(c, "LOST");
    await a.resume(copied);
    expect(await count(b, copied)).toBe(2);
    expect(await a.sandbox(ahead)).toMatchObject({ status: "TERMINATED", terminatedBy: "node_lost" });
    const billed = async () => (await a.get(`usage?sandboxId=${ahead}`)).diskGiBSecs;
    const billedAtLoss = await billed();
    const [earlier] = await snapshotsOf(ahead);
    expect(await count(a, await a.create({ snapshotId: earlier.id }))).toBe(2);
    expect(await billed()).toBe(billedAtLoss);

    await c.start();
    const [latest, ...older] = await snapshotsOf(ahead);
    expect(older).toEqual([earlier]);
    expect(await count(a, await a.create({ snapshotId: latest.id }))).toBe(3);
  });

  test("a node that is told to stop hands over its processes, and its home refuses to start alone", async () => {
    const id = await counting(b);
    await b.stop();
    expect(b.vms()).toEqual([]);
    expect(await count(a, id)).toBe(2);
    await expect(b.start({ TORPOR_DATABASE_URL: "" })).rejects.toThrow(/belongs with another database/);
  });
});

test("nodes that start together on an empty database, with no S3, all come to serve", async () => {
  cluster.database = await cluster.postgres.createDatabase();
  const fresh = [await cluster.addMachine(), await cluster.addMachine()];
  for (const node of fresh) node.clusterEnv.TORPOR_S3_URL = "";
  await Promise.all(fresh.map((node) => cluster.join(node)));
  for (const node of fresh) await counting(node);
  expect(await cluster.query("select name from images")).toEqual([{ name: "base" }]);
  expect(fresh.flatMap(({ log }) => log.filter(({ level }) => level >= 50))).toEqual([]);
});

test("a node needs a secret key, and gives it to a database that had none", async () => {
  cluster.database = await cluster.postgres.createDatabase();
  const node = await cluster.addMachine();
  await expect(node.start({ ...node.clusterEnv, TORPOR_SECRET_KEY: "" })).rejects.toThrow(/needs TORPOR_SECRET_KEY/);

  const store = await openPostgres(cluster.postgres.urlOf(cluster.database), new AbortController().signal);
  onTestFinished(() => store.close());
  await sharedValue(store, "id", () => "a cluster");
  const sealed = (await openVault(store, [""])).seal("a value");
  await cluster.join(node);
  await expect(openVault(store, [""])).rejects.toThrow("another key");
  expect((await openVault(store, [SECRET_KEY])).open(sealed)).toBe("a value");
});
