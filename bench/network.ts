/**
 * A guest's outbound TCP, beside QEMU's user-mode networking with the same kernel, image and client.
 * Run with `node scripts/run-ts.mjs bench/network.ts [ROUNDS] [SECONDS] [rates] [installs] [crowd]`.
 * Nothing leaves the namespaces that it makes.
 */
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, readFileSync } from "node:fs";
import { connect, createServer, type Socket } from "node:net";
import { cpus, loadavg } from "node:os";
import { join } from "node:path";
import { ARCHES } from "../src/engine/qemu/arch.ts";
import { devicesOf, kernelArguments, type Machine } from "../src/engine/qemu/machine.ts";
import { mountRoot, prepareKernel } from "../src/guest/boot.ts";
import { startCommand } from "../src/guest/commands.ts";
import { Guest } from "../src/guest/guest.ts";
import { followOutput } from "../src/guest/output.ts";
import { run } from "../src/host/programs.ts";
import { MAX_CONNECTIONS } from "../src/network/connections.ts";
import { readSetting } from "../src/settings/settings.ts";
import { ensureAssets } from "../src/setup/assets.ts";
import { until } from "../test/support/api.ts";
import { AT, Outside } from "../test/support/outside.ts";
import { buildMirror, installsFrom } from "./mirror.ts";

const [rounds = 3, seconds = 3] = process.argv.slice(2, 4).map(Number);
const wanted = (part: string): boolean => process.argv.length <= 4 || process.argv.includes(part);
const MIRROR = `http://${AT.one}`;
const PORT = { source: 5001, sink: 5002, echo: 5003 };
const RELAY_PORT = 5004;

const RATES = `
import json, socket, time
from concurrent.futures import ThreadPoolExecutor
def dial(port):
    s = socket.socket(); s.setsockopt(6, socket.TCP_NODELAY, 1); s.connect(("${AT.one}", port)); return s
def repeat(step):
    total, end = 0, time.monotonic() + ${seconds}
    while time.monotonic() < end: total += step()
    return total
def rate(work):
    began = time.monotonic(); return work() / (time.monotonic() - began)
block = bytearray(256 * 1024)
def download():
    with dial(${PORT.source}) as s: return repeat(lambda: s.recv_into(block)) / 1e6
def upload():
    with dial(${PORT.sink}) as s:
        repeat(lambda: s.send(block)); s.shutdown(socket.SHUT_WR); return int(s.recv(32)) / 1e6
def exchange(s):
    s.send(b"x"); assert s.recv(1) == b"x"; return 1
def connection():
    with dial(${PORT.echo}) as s: return exchange(s)
def parallel():
    with ThreadPoolExecutor(16) as pool: return sum(pool.map(repeat, [connection] * 16))
def round_trips(port):
    with dial(port) as s: return repeat(lambda: exchange(s))
print(json.dumps({
    "download, MB/s": rate(download), "upload, MB/s": rate(upload),
    "connections/s, one at a time": rate(lambda: repeat(connection)), "connections/s, 16 at a time": rate(parallel),
    "round trips/s": rate(lambda: round_trips(${PORT.echo})),
    "round trips/s, through one more process": rate(lambda: round_trips(${RELAY_PORT}))}))`;

const INSTALLS = `
import json, subprocess, tempfile, time
def seconds(command, undo="true"):
    with tempfile.TemporaryDirectory() as folder:
        def run(text):
            done = subprocess.run(text, shell=True, cwd=folder, capture_output=True); assert done.returncode == 0, done
        began = time.monotonic(); run(command); took = time.monotonic() - began
        run(undo); return took
print(json.dumps({name + ", s": seconds(**each) for name, each in ${JSON.stringify(installsFrom(MIRROR))}.items()}))`;

/** Opens as many connections as a sandbox may have, uses each once, and tries one more. */
const CROWD = `
import resource, socket, time
resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 65536))
began = time.monotonic()
held = [socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK) for _ in range(${MAX_CONNECTIONS})]
for s in held: s.connect_ex(("${AT.one}", ${PORT.echo}))
for s in held: s.setblocking(True); s.send(b"x")
answered = sum(s.recv(1) == b"x" for s in held)
print(f"{answered} of {len(held)} connections at once were answered, in {time.monotonic() - began:.0f} s.")
print("One more was", "refused." if socket.socket().connect_ex(("${AT.one}", ${PORT.echo})) else "let in.")`;

/** The address and gateway are QEMU's defaults. */
const CARD_UP = `
import os
os.system("ip link set eth0 up && ip address add 10.0.2.15/24 dev eth0 && ip route add default via 10.0.2.2")`;

const SERVERS: Record<keyof typeof PORT, (socket: Socket) => void> = {
  source(socket) {
    const block = Buffer.alloc(256 * 1024);
    const more = (error?: Error | null): unknown => error ?? socket.write(block, more);
    more();
  },
  sink: (socket) => socket.resume().on("end", () => socket.end(`${socket.bytesRead}`)),
  echo: (socket) => socket.pipe(socket),
};

/** Only copies bytes, so it shows the least that any process in a guest's way costs. */
const RELAY = `require("net").createServer({ noDelay: true }, (near) => {
  const far = require("net").connect({ host: "${AT.one}", port: ${PORT.echo}, noDelay: true });
  require("stream").pipeline(near, far, near, () => {});
}).listen(${RELAY_PORT})`;

type Python = (script: string) => Promise<string>;

/** Boots the sandbox's hardware with QEMU's usual network card in place of its own, and the agent only to start the client. */
async function bootWithCard(outside: Outside, machine: Machine, stopped: AbortSignal): Promise<Python> {
  const assets = await ensureAssets(readSetting("cacheDir", process.env), () => {});
  const [disk, channel] = ["disk", "channel"].map((name) => join(outside.directory, name));
  await run("qemu-img", ["create", "-f", "qcow2", "-F", "qcow2", "-b", assets.baseDisk, disk, "5G"]);
  const [program, ...args] = [
    ...[...outside.near.command, ARCHES[machine.arch].qemu, "-nodefaults", "-display", "none", "-serial", "null"],
    ...["-accel", machine.accel, "-machine", machine.type, "-cpu", machine.cpuModel, "-m", `${machine.memoryMiB}`],
    ...["-kernel", assets.kernel, "-initrd", assets.initramfs, "-append", kernelArguments(machine)],
    ...["-chardev", `socket,id=channel,path=${channel},server=on`, "-drive", `if=none,id=none0,file=${disk}`],
    ...[...devicesOf(1), "virtio-net-pci,netdev=user,romfile="].flatMap((device) => ["-device", device]),
    ...["-netdev", "user,id=user"],
  ];
  const qemu = spawn(program, args, { stdio: "ignore", signal: stopped }).on("error", () => {});
  await until(() => existsSync(channel) || qemu.exitCode !== null);
  const socket = connect(channel).on("error", () => {});
  await once(socket, "connect");
  const guest = new Guest(machine, assets.baseConfig);
  guest.channel.open(socket, { midFrame: false });
  guest.channel.release();
  await prepareKernel(guest, 1);
  await mountRoot(guest, 5, AT.dns);
  const python: Python = async (script) => {
    const { id } = await startCommand(guest, { command: ["python3", "-c", script], user: "root", followed: true });
    let output = "";
    for await (const event of followOutput(guest, id, {})) if ("data" in event) output += event.data;
    return output;
  };
  const said = await python(CARD_UP);
  if (said) throw new Error(said);
  return python;
}

const outside = new Outside();
const stop = new AbortController();
function cleanUp(): Promise<void> {
  stop.abort();
  return outside.destroy();
}
// VMs outlive their daemon.
for (const signal of ["SIGINT", "SIGTERM"]) process.once(signal, () => cleanUp().finally(() => process.exit(1)));
try {
  const { daemon, far } = await outside.start({});
  for (const [name, serve] of Object.entries(SERVERS)) {
    const options = { allowHalfOpen: true, noDelay: true };
    await far.listen(
      createServer(options, (socket) => serve(socket.on("error", () => {}))),
      PORT[name],
    );
  }
  const [program, ...inside] = far.command;
  spawn(program, [...inside, process.execPath, "-e", RELAY], { signal: stop.signal }).on("error", () => {});
  if (wanted("installs")) await far.listen(await buildMirror(join(outside.directory, "mirror"), MIRROR), 80);
  const id = await daemon.create({ autoSuspendSecs: 0 });
  const { machine } = daemon.stateOf(id).memory;
  const guests: Record<string, Python> = {
    Torpor: (script) => daemon.sh(id, ["python3", "-c", script], { user: "root" }),
  };
  if (wanted("rates") || wanted("installs"))
    guests["QEMU user-mode"] = await bootWithCard(outside, machine, stop.signal);

  const samples: Record<string, Record<string, number[]>> = {};
  // They take turns, so that a change in the machine's load falls on both.
  for (let round = 0; round < rounds; round++) {
    for (const [side, python] of Object.entries(guests)) {
      const results: Record<string, number> = {};
      if (wanted("rates")) Object.assign(results, JSON.parse(await python(RATES)));
      if (wanted("installs")) Object.assign(results, JSON.parse(await python(INSTALLS)));
      for (const [measure, value] of Object.entries(results)) {
        samples[measure] ??= {};
        samples[measure][side] = [...(samples[measure][side] ?? []), value];
      }
    }
  }
  const summary = (values: number[]): string => {
    const sorted = values.toSorted((a, b) => a - b).map((value) => value.toFixed(value < 100 ? 1 : 0));
    return `${sorted[sorted.length >> 1]} (${sorted[0]} to ${sorted.at(-1)})`;
  };
  console.log(`${cpus().length} x ${cpus()[0]?.model}, ${machine.accel}, load ${loadavg()[0]}`);
  console.log(`Median and range of ${rounds} rounds of ${seconds} s\n`);
  console.log(`| | ${Object.keys(guests).join(" | ")} |\n| --- | --- | --- |`);
  for (const [measure, sides] of Object.entries(samples)) {
    console.log(`| ${measure} | ${Object.values(sides).map(summary).join(" | ")} |`);
  }
  if (wanted("crowd")) {
    const mebibytes = (field: string): number => {
      const status = readFileSync(`/proc/${daemon.process.pid}/status`, "utf8");
      return Math.round(Number(new RegExp(`${field}:\\s+(\\d+)`).exec(status)?.[1]) / 1024);
    };
    const before = mebibytes("VmRSS");
    console.log(`\n${await daemon.sh(id, ["python3", "-c", CROWD])}`);
    console.log(`The daemon had ${before} MiB before, and at most ${mebibytes("VmHWM")} MiB.`);
  }
} finally {
  await cleanUp();
}
