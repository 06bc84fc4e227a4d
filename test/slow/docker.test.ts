/** The `docker` image, driven as `user` with Docker's own client. No registry is needed. */
import { once } from "node:events";
import https from "node:https";
import { createServer } from "node:net";
import { afterAll, beforeAll, expect, test } from "vitest";
import { until } from "../support/api.ts";
import { BUILD_MS, setUpWith } from "../support/built-in.ts";
import { makeCertificate } from "../support/certificates.ts";
import { AT, Outside } from "../support/outside.ts";

const DOCKERFILE = `FROM tiny
RUN echo built > /made
CMD ["sh", "-c", "n=0; while :; do n=$((n + 1)); echo $(cat /made) $n | nc -Nl 80 > /dev/null; done"]`;

const COMPOSE = {
  name: "app",
  services: {
    counter: { image: "counter", ports: ["8080:80"], restart: "always", mem_limit: "64m" },
    asker: { image: "tiny", command: ["sh", "-c", "until nc counter 80; do sleep 0.2; done"], depends_on: ["counter"] },
  },
};

const outside = new Outside();
let daemon;
let id;
const sh = (command, sandbox = id) => daemon.sh(sandbox, `set -e -o pipefail\n${command}`, { timeoutSecs: 220 });
/** Each call adds one to a number that only the container's process holds. */
const count = (sandbox = id) => sh("until nc 127.0.0.1 8080 | grep .; do sleep 0.2; done", sandbox);

beforeAll(async () => {
  await setUpWith("docker");
  const pair = await makeCertificate(outside.directory, "one", ["one.test"]);
  ({ daemon } = await outside.start({ "one.test": AT.one, "two.test": AT.two }, [], {
    NODE_EXTRA_CA_CERTS: pair.certFile,
  }));
  await outside.far.listen(
    https.createServer(pair, ({ headers }, answer) => answer.end(`${headers["x-token"] === "the real one"}`)),
    443,
  );
  await daemon.post("secrets", { name: "token", value: "the real one", hosts: ["one.test"] });
  id = await daemon.create({ image: "docker", egress: { allow: ["one.test"] }, secrets: { TOKEN: "token" } });
}, BUILD_MS);
afterAll(() => outside.destroy());

test("docker run works with nobody starting the engine", async () => {
  await sh(`programs="/bin/sh /bin/cat /bin/sleep /bin/nc"
    tar -ch $programs $(ldd $programs | grep -o '/.*\\.so[.0-9]*' | sort -u) | docker import - tiny`);
  expect(await sh("docker run --rm tiny sh -c 'echo $$'")).toBe("1");
  expect((await daemon.get(`sandboxes/${id}/commands`)).items).toEqual([]);
});

test("docker build and docker compose up give containers that find each other and publish a port", async () => {
  await daemon.write(id, "app/Dockerfile", DOCKERFILE);
  await daemon.write(id, "app/compose.yaml", JSON.stringify(COMPOSE));
  await sh("cd app && docker build --tag counter . && docker compose up --detach");
  expect(await sh("docker logs --follow app-asker-1")).toBe("built 1");
  expect(await count()).toBe("built 2");
});

test("containers resolve names and reach the outside as the sandbox's policy allows, and no further", async () => {
  await outside.far.listen(
    createServer((socket) => socket.on("error", () => {}).end("outside")),
    7000,
  );
  const script = `for host in one.test two.test ${AT.two}; do nc -d $host 7000 2> /dev/null || echo -n refused; echo; done`;
  for (const network of ["bridge", "app_default"]) {
    expect(await sh(`docker run --rm --network ${network} tiny sh -c '${script}'`)).toBe("outside\nrefused\nrefused");
  }
});

test("a container's connection carries bulk both ways, and is reset by a pause though it only reads", async () => {
  const server = await outside.far.listen(createServer(), 7001);
  const connected = once(server, "connection");
  const script = "cat /bin/sh /bin/sh | nc one.test 7001 > /out/echoed";
  await sh(`docker run --detach --name reader --volume ~/echo:/out tiny sh -c '${script}'`);
  const [socket] = await connected;
  socket.on("error", () => {}).pipe(socket);
  await sh("until cat /bin/sh /bin/sh | cmp -s - echo/echoed; do sleep 0.2; done");
  expect(await sh("docker inspect --format '{{.State.Running}}' reader")).toBe("true");
  await daemon.pause(id);
  await daemon.resume(id);
  await sh("docker wait reader; docker rm reader");
});

test("a container can use the sandbox's secrets with no set-up", async () => {
  const curl = `curl -sS -H "X-Token: $TOKEN" https://one.test`;
  expect(await sh(`docker run --rm --volume /usr:/usr:ro --volume /lib:/lib:ro tiny ${curl}`)).toBe("true");
});

test("an idle engine lets the sandbox sleep, and its containers carry on, in a fork too", async () => {
  await daemon.patch(`sandboxes/${id}`, { autoSuspendSecs: 2 });
  expect(await daemon.reaches(id, "PAUSED")).toMatchObject({ pausedBy: "idle" });
  await daemon.patch(`sandboxes/${id}`, { autoSuspendSecs: 0 });
  const [fork] = (await daemon.post(`sandboxes/${id}/fork`, { count: 1 })).items;
  expect([await count(), await count(fork.id), await count()]).toEqual(["built 3", "built 3", "built 4"]);
  await daemon.remove(fork.id);
});

test("a container is frozen with the sandbox, so a checkpoint has all that it wrote, and the engine starts again", async () => {
  // The writer never rests, so the two files differ on a disk that was saved while it ran on.
  const writer = "i=0; while :; do i=$((i + 1)); echo $i >> /out/one; echo $i >> /out/two; done";
  await sh(`docker run --detach --name writer --volume ~/out:/out tiny sh -c '${writer}'`);
  await until(async () => (await daemon.exec(id, "test -s out/two")).exitCode === 0);
  const inContainer = await sh("cat /proc/$(docker inspect --format '{{.State.Pid}}' writer)/cgroup");
  expect(inContainer).toMatch(/^0::\/docker\//);
  const checkpoint = await daemon.post(`sandboxes/${id}/checkpoints`);
  await daemon.remove(id);

  id = await daemon.create({ checkpointId: checkpoint.id });
  const [one, two] = (await sh("tail -qn1 out/one out/two")).split("\n").map(Number);
  expect([0, 1]).toContain(one - two);
  expect(await sh("docker ps --format '{{.Names}}'")).toBe("app-counter-1");
  expect(await count()).toBe("built 1");
});

test("an engine that cannot start gives its client an error, and starts for the next once it can", async () => {
  await sh(
    "docker rm --force app-counter-1; cp /etc/docker/daemon.json . && echo '{' | sudo tee /etc/docker/daemon.json",
  );
  await sh("sudo pkill dockerd; while pgrep dockerd; do sleep 0.2; done");
  expect((await daemon.exec(id, "docker ps", { timeoutSecs: 200 })).exitCode).toBe(1);
  expect(await sh("tail /var/log/docker.log")).toContain("daemon.json");
  expect(await sh("sudo cp daemon.json /etc/docker && docker images --format '{{.Repository}}' tiny")).toBe("tiny");
});
