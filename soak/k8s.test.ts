/** The image and the chart on a real one-node Kubernetes, with PostgreSQL and SeaweedFS. It needs root. */
import { randomUUID } from "node:crypto";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { Api, until } from "../test/support/api.ts";
import { busyboxImage, ociArchiveOf } from "../test/support/oci.ts";
import { Postgres, S3 } from "../test/support/servers.ts";
import { buildImageArchive, buildPauseImage, IMAGE } from "./k8s/image.ts";
import { HOST, Kubernetes } from "./k8s/kubernetes.ts";

const CHART = "deploy/helm/torpor";
const VALUES = {
  ...{ image: IMAGE, imagePullPolicy: "Never", secret: "torpor", replicas: 2 },
  resources: { requests: { cpu: "500m" }, limits: { memory: "3Gi" } },
};
const WAIT = "--timeout=10m";

/** Its token is in no file, and its count is of the questions that it has answered. */
const WITNESS = `
import itertools, os, socket
token = os.urandom(16).hex()
server = socket.create_server(("127.0.0.1", 8000))
for count in itertools.count(1):
    with server.accept()[0] as client:
        client.sendall(f"{os.getpid()} {token} {count}".encode())`;

const machineSettings = () =>
  ["vm/overcommit_memory", "kernel/panic", "kernel/panic_on_oops", "kernel/keys/root_maxkeys"].map((name) =>
    readFileSync(`/proc/sys/${name}`, "utf8"),
  );

const settingsBefore = machineSettings();
const scratch = mkdtempSync("/var/tmp/torpor-images-");
const [kubernetes, postgres, s3] = [new Kubernetes(), new Postgres(HOST), new S3(HOST)];
const { kubectl, helm } = kubernetes;
let api: Api;

const pods = async () => (await kubernetes.get("pods")).items;
const processStatus = () => kubectl("exec", "torpor-0", "--", "cat", "/proc/1/status");
const readyNodes = async () => (await api.get("nodes")).items.filter(({ status }) => status === "READY");

/** Until every pod is of the newest revision, and behind the Service. */
async function settled() {
  await kubectl("rollout", "status", "statefulset/torpor", WAIT);
  await until(async () => (await readyNodes().catch(() => [])).length === VALUES.replicas, 600_000);
}

async function podOf(id: string) {
  const { nodeId } = await api.sandbox(id);
  const { url } = (await readyNodes()).find((node) => node.id === nodeId);
  return (await pods()).find(({ status }) => status.podIP === new URL(url).hostname).metadata.name;
}

/** A running sandbox on the given pod, and a check that its process has forgotten nothing since the last one. */
async function startWitness(pod: string) {
  const { status } = await kubernetes.get(`pod/${pod}`);
  const id = await new Api(`http://${status.podIP}:7466`, api.key).create({ memoryMiB: 256, autoSuspendSecs: 0 });
  expect(await podOf(id)).toBe(pod);
  await api.background(id, ["python3", "-c", WITNESS]);
  const ask = () => api.sh(id, ["bash", "-c", "cat < /dev/tcp/127.0.0.1/8000"]);
  const [pid, token] = (await until(() => ask().catch(() => false))).split(" ");
  let count = 1;
  return { id, expectAlive: async () => expect(await ask()).toBe(`${pid} ${token} ${++count}`) };
}

beforeAll(async () => {
  if (process.getuid() !== 0) throw new Error("This test runs a Kubernetes node, which takes root.");
  await kubernetes.start([await buildImageArchive(scratch), await buildPauseImage(scratch)]);
  await Promise.all([postgres.start(), s3.start(), kubernetes.addVolume("a"), kubernetes.addVolume("b")]);
  const key = randomUUID();
  const stringData = { TORPOR_API_KEY: key, TORPOR_DATABASE_URL: postgres.urlOf("postgres"), ...s3.env };
  await kubernetes.apply({ apiVersion: "v1", kind: "Secret", metadata: { name: "torpor" }, stringData });
  await helm(["install", "torpor", CHART], VALUES);
  api = new Api(`http://${(await kubernetes.get("service/torpor")).spec.clusterIP}:7466`, key);
  await settled();
});

afterEach(async ({ task }) => {
  if (task.result?.state === "fail")
    console.error(await kubectl("logs", "--selector=app.kubernetes.io/name=torpor", "--prefix", "--tail=40"));
  for (const { id } of (await api.get("sandboxes")).items) await api.remove(id);
});

afterAll(async () => {
  await kubernetes.stop();
  await Promise.all([postgres.destroy(), s3.destroy()]);
  rmSync(scratch, { recursive: true });
  expect(machineSettings()).toEqual(settingsBefore);
});

test("pods start at the first try, with no network, root or capability", async () => {
  for (const { metadata, status } of await pods()) {
    const lastWords = await kubectl("logs", metadata.name, "--previous").catch(() => "");
    expect(status.containerStatuses[0].restartCount, lastWords).toBe(0);
  }
  const status = await processStatus();
  for (const line of [/^Uid:\t7466/m, /^CapBnd:\t0+$/m, /^NoNewPrivs:\t1/m]) expect(status).toMatch(line);
  const nodes = await kubectl("exec", "torpor-0", "--", "torpor", "node", "list");
  expect(nodes.match(/READY/g)).toHaveLength(2);
});

test("a process keeps its memory when its pod is deleted", async () => {
  const witness = await startWitness("torpor-0");
  const before = await kubernetes.get("pod/torpor-0");
  const { nodeId } = await api.sandbox(witness.id);
  await kubectl("delete", "pod/torpor-0", WAIT);
  // It is set never to sleep, so it wakes without being called.
  await api.reaches(witness.id, "RUNNING", 300_000);
  await witness.expectAlive();

  await settled();
  expect((await kubernetes.get("pod/torpor-0")).metadata.uid).not.toBe(before.metadata.uid);
  expect((await readyNodes()).map(({ id }) => id)).toContain(nodeId);
  await witness.expectAlive();
});

test("processes on every pod keep their memory through a rolling upgrade to a strict seccomp profile", async () => {
  const witnesses = [await startWitness("torpor-0"), await startWitness("torpor-1")];
  const uids = async () => (await pods()).map(({ metadata }) => metadata.uid);
  const before = await uids();
  // The tests that follow run under this profile too.
  const seccompProfile = await kubernetes.addSeccompProfile(["clone", "mount", "umount2", "pivot_root"]);
  await helm(["upgrade", "torpor", CHART], { ...VALUES, seccompProfile });
  await settled();
  expect((await uids()).filter((uid) => !before.includes(uid))).toHaveLength(2);
  expect(await processStatus()).toMatch(/^Seccomp:\t2/m);
  for (const witness of witnesses) await witness.expectAlive();
  expect((await api.get("snapshots")).items).toEqual([]);
});

test("the memory that sandboxes may have follows the pod's limit", async () => {
  for (const { memoryMiB } of (await api.get("nodes")).items) expect(memoryMiB).toBe(3072);
});

test("a pod can import an image, and the other can run it", async () => {
  await api.call("PUT", "images/busybox?wait=true", ociArchiveOf(await busyboxImage()));
  const ids = [await api.create({ image: "busybox" }), await api.create({ image: "busybox" })];
  expect(new Set(await Promise.all(ids.map(podOf))).size).toBe(2);
  for (const id of ids) expect(await api.sh(id, "readlink /bin/sh")).toBe("busybox");
});

test("the disruption budget lets only one pod be evicted, and its process lives on", async () => {
  const witness = await startWitness("torpor-1");
  await kubernetes.evict("torpor-1");
  await expect(kubernetes.evict("torpor-0")).rejects.toThrow("disruption budget");
  await kubectl("wait", "poddisruptionbudget/torpor", "--for=jsonpath={.status.disruptionsAllowed}=1", WAIT);
  await settled();
  await witness.expectAlive();
});

test("processes keep their memory through a change to the mode that needs no user namespace", async () => {
  const witness = await startWitness("torpor-0");
  await helm(["upgrade", "torpor", CHART], { ...VALUES, userNamespaces: false });
  await settled();
  await witness.expectAlive();
  const namespaces = "for p in /proc/[0-9]*; do readlink $p/ns/user; done | sort -u | wc -l";
  const inPod = await kubectl("exec", await podOf(witness.id), "--", "sh", "-c", namespaces);
  expect(inPod.trim()).toBe("1");
});

test("a paused process resumes on another pod when its own is scaled away", async () => {
  const witness = await startWitness("torpor-1");
  await api.pause(witness.id);
  await kubectl("scale", "statefulset/torpor", "--replicas=1");
  await kubectl("wait", "pod/torpor-1", "--for=delete", WAIT);
  await api.resume(witness.id);
  await witness.expectAlive();
  expect(await podOf(witness.id)).toBe("torpor-0");
});

test.each([
  [{ image: "" }, "Set `image`"],
  [{ secret: "" }, "Set `secret`"],
  [{ resources: { limits: { memory: "8GB" } } }, "a size such as 8Gi"],
  [{ resources: { limits: { memory: "1.5G" } } }, "need 2Gi"],
  [{ replica: 3 }, "replica"],
])("the chart refuses %j", async (values, message) => {
  await expect(helm(["template", CHART], { ...VALUES, ...values })).rejects.toThrow(message);
});

test.each([
  [{ resource: "devices.kubevirt.io/kvm" }, { resources: { limits: { "devices.kubevirt.io/kvm": "1" } } }],
  [{ privileged: true }, { securityContext: { privileged: true } }],
])("Kubernetes accepts a pod with KVM by %j", async (kvm, container) => {
  const manifest = await helm(["template", "kvm", CHART, "--show-only=templates/statefulset.yaml"], {
    ...VALUES,
    kvm: { ...kvm, group: 993 },
  });
  expect((await kubernetes.apply(manifest, "--dry-run=server")).spec.template.spec).toMatchObject({
    securityContext: { supplementalGroups: [993] },
    containers: [{ ...container, env: expect.arrayContaining([{ name: "TORPOR_ACCEL", value: "kvm" }]) }],
  });
});
