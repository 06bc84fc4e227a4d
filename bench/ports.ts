/**
 * Times port URLs, and Debian's OpenSSH client through the printed entry, against a daemon of its own.
 *
 * node scripts/run-ts.mjs bench/ports.ts [--rounds 20] [--secs 3] [--output-mb 100] [--file-mb 100] [--files 1000]
 */
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { Agent } from "node:http";
import { cpus, loadavg } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { begin, OpenSsh, torpor, toward } from "../test/ports/support.ts";
import { until } from "../test/support/api.ts";
import { TestDaemon } from "../test/support/daemon.ts";
import { ensurePackages } from "../test/support/packages.ts";

const size = (usual: number) => ({ type: "string", default: String(usual) }) as const;
const { values } = parseArgs({
  options: { rounds: size(20), secs: size(3), "output-mb": size(100), "file-mb": size(100), files: size(1000) },
});
for (const [name, value] of Object.entries(values)) assert.match(value, /^[1-9]\d*$/, `--${name} must be a count.`);
const [rounds, secs, fileCount] = [Number(values.rounds), Number(values.secs), Number(values.files)];
const [outputMb, fileMb] = [Number(values["output-mb"]), Number(values["file-mb"])];

/** As little as a server can do, so that the figures are Torpor's. It reads any body and answers `/N` with N bytes. */
const SERVER = String.raw`
import socket
listener = socket.create_server(("127.0.0.1", 8000), backlog=128)
block = memoryview(bytearray(1 << 18))
while True:
    with listener.accept()[0] as s:
        head, _, body = s.recv(65536).partition(b"\r\n\r\n")
        left = int((head.partition(b"content-length: ")[2] or b"0").split()[0]) - len(body)
        while left: left -= s.recv_into(block)
        left = int(head.split()[1][1:])
        s.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % left)
        while left: left -= s.send(block[:left])`;

const samples = new Map<string, number[]>();

/** Records milliseconds, or with `amount`, so many per second. */
async function time(name: string, work: () => Promise<unknown>, amount?: () => number): Promise<void> {
  const began = performance.now();
  await work();
  const ms = performance.now() - began;
  samples.set(name, [...(samples.get(name) ?? []), amount ? (amount() * 1000) / ms : ms]);
}

async function timePort(daemon: TestDaemon, id: string): Promise<void> {
  await daemon.background(id, ["python3", "-c", SERVER]);
  const { url, token } = await daemon.post(`sandboxes/${id}/ports`, { port: 8000 });
  const agent = new Agent({ keepAlive: true });
  async function fetchBytes(bytes = 0, body?: Buffer): Promise<boolean> {
    const response = await begin({ ...toward(url, `/${bytes}`, { "x-torpor-token": token }), agent, body });
    let received = 0;
    for await (const chunk of response) received += chunk.length;
    return response.statusCode === 200 && received === bytes;
  }
  const request = async (bytes?: number, body?: Buffer) => assert(await fetchBytes(bytes, body));
  async function suspend(): Promise<void> {
    await daemon.patch(`sandboxes/${id}`, { autoSuspendSecs: 1 });
    await daemon.reaches(id, "PAUSED");
    await daemon.patch(`sandboxes/${id}`, { autoSuspendSecs: 0 });
    // The next spare VM starts meanwhile, as it would in any real sleep.
    await sleep(300);
  }

  await until(fetchBytes);
  for (let round = 0; round < rounds; round++) {
    await time("request to a running sandbox, ms", request);
    await suspend();
    await time("request that wakes it, ms", request);
    await suspend();
    await time("plain resume, ms", () => daemon.resume(id));
    await time("first request after that resume, ms", request);
  }
  for (const length of [1, 16]) {
    let count = 0;
    const end = performance.now() + secs * 1000;
    const client = async (): Promise<void> => {
      for (; performance.now() < end; count++) await request();
    };
    await time(
      `requests/s, ${length} at a time`,
      () => Promise.all(Array.from({ length }, client)),
      () => count,
    );
  }
  await time(
    "HTTP download, MB/s",
    () => request(fileMb * 1e6),
    () => fileMb,
  );
  await time(
    "HTTP upload, MB/s",
    () => request(0, Buffer.alloc(fileMb * 1e6)),
    () => fileMb,
  );
  agent.destroy();
}

async function timeSsh(daemon: TestDaemon, id: string, openssh: OpenSsh): Promise<void> {
  await openssh.add(daemon, id);
  const local = (...parts: string[]): string => join(openssh.folder, ...parts);
  async function run(program: string, ...args: string[]): Promise<Buffer> {
    const { code, stderr, bytes } = await openssh.run(program, ...args);
    assert.equal(code, 0, stderr);
    return bytes;
  }
  for (let round = 0; round < rounds; round++) {
    await time("ssh `true`, ms", () => run("ssh", id, "true"));
    await time("torpor sandbox ssh `true`, ms", async () => {
      assert.equal((await torpor(daemon, "sandbox", "ssh", id, "true").finish()).code, 0);
    });
    await time("the same by the exec call, ms", () => daemon.sh(id, "true"));
  }
  const flood = async () =>
    assert.equal((await run("ssh", id, `head -c ${outputMb}MB /dev/zero`)).length, outputMb * 1e6);
  await time("ssh output, MB/s", flood, () => outputMb);

  const large = randomBytes(fileMb * 1e6);
  writeFileSync(local("large"), large);
  await time(
    "scp a large file in, MB/s",
    () => run("scp", "large", `${id}:`),
    () => fileMb,
  );
  await time(
    "scp a large file out, MB/s",
    () => run("scp", `${id}:large`, "back"),
    () => fileMb,
  );
  assert(readFileSync(local("back")).equals(large));
  await time(
    "the same in by the files call, MB/s",
    () => daemon.write(id, "other", large),
    () => fileMb,
  );
  await time(
    "the same out by the files call, MB/s",
    () => daemon.read(id, "other"),
    () => fileMb,
  );

  mkdirSync(local("small"));
  for (let i = 0; i < fileCount; i++) writeFileSync(local("small", `${i}`), randomBytes(1000));
  await time(
    "scp small files in, files/s",
    () => run("scp", "-r", "small", `${id}:`),
    () => fileCount,
  );
  await time(
    "scp small files out, files/s",
    () => run("scp", "-r", `${id}:small`, "returned"),
    () => fileCount,
  );
  assert.equal(readdirSync(local("returned")).length, fileCount);
}

await ensurePackages(["openssh-client"]);
const daemon = await new TestDaemon().start();
const openssh = new OpenSsh();
try {
  const id = await daemon.create({ autoSuspendSecs: 0 });
  await timePort(daemon, id);
  await timeSsh(daemon, id, openssh);
} finally {
  openssh.remove();
  await daemon.destroy();
}

console.log(`${cpus().length} x ${cpus()[0]?.model}, load ${loadavg()[0]?.toFixed(1)}`);
const rows = [...samples].map(([name, all]) => {
  const sorted = all.toSorted((a, b) => a - b).map((value) => Number(value.toFixed(1)));
  return [name, { median: sorted[sorted.length >> 1], min: sorted[0], max: sorted.at(-1), runs: sorted.length }];
});
console.table(Object.fromEntries(rows));
