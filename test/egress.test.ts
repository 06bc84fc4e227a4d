import { execFileSync } from "node:child_process";
import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer as httpServer } from "node:http";
import { createServer as httpsServer } from "node:https";
import { createServer } from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { crc32 } from "node:zlib";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { until } from "./support/api.ts";
import { AT, Outside } from "./support/outside.ts";
import { ensurePackages } from "./support/packages.ts";

const NAMES = {
  "one.test": AT.one,
  "neighbour.test": AT.one,
  "two.test": AT.two,
  "a.wild.test": AT.three,
  "moves.wild.test": AT.two,
  "six.test": AT.six,
  "closed.test": AT.closed,
};
const LONG_TEXT = ["a", "b", "c", "d", "e", "f"].map((letter) => letter.repeat(250));
const outside = new Outside();
const files = join(outside.directory, "files");
let daemon;
let id;
let nextPort = 7000;

const sha256 = (bytes) => createHash("sha256").update(bytes).digest("hex");
const setPolicy = (policy, sandbox = id) => daemon.call("PUT", `sandboxes/${sandbox}/egress`, policy);
const denials = async (sandbox = id) =>
  (await daemon.get(`events?sandboxId=${sandbox}&limit=1000`)).items
    .filter(({ type }) => type === "egress.denied")
    .map(({ cause, detail }) => ({ cause, ...detail }));
const denied = (wanted) => expect.poll(denials, { timeout: 30_000 }).toContainEqual(expect.objectContaining(wanted));

/** For each `HOST[:PORT] [CLAIMED NAME]`, the address that answered an HTTP request, or why none did. */
async function reach(targets: string[], sandbox = id) {
  const script = `for target; do
    set -- $target; host=\${1%:*}; port=80; [[ $1 = *:* ]] && port=\${1##*:}
    if { exec 3<>/dev/tcp/$host/$port; } 2>/tmp/error; then
      (printf '%s' "GET /where HTTP/1.0"$'\\r\\n'"Host: \${2:-$host}"$'\\r\\n\\r\\n' >/tmp/request; cat /tmp/request >&3) 2>/dev/null
      answer=reset; while read -r line; do answer=$line; done <&3 2>/dev/null; echo $answer
    elif [[ $(</tmp/error) = *"not known"* ]]; then echo unknown
    elif [[ $(</tmp/error) = *refused* ]]; then echo refused; else head -n1 /tmp/error; fi
  done`;
  const lines = (await daemon.sh(sandbox, ["bash", "-c", script, "bash", ...targets])).split("\n");
  return Object.fromEntries(targets.map((target, i) => [target, lines[i]]));
}

async function expectReach(expected: Record<string, string>, sandbox = id) {
  expect(await reach(Object.keys(expected), sandbox)).toEqual(expected);
}

/** Starts a command that connects to a new server as descriptor 3, and returns the server's end. */
async function dial(script: string, { sandbox = id, host = "one.test" } = {}) {
  const port = nextPort++;
  const server = await outside.far.listen(createServer({ allowHalfOpen: true }), port);
  const connected = once(server, "connection");
  const command = `exec >/tmp/out${port} 2>&1 3<>/dev/tcp/${host}/${port}; echo >&3; ${script}; echo "status $?"`;
  await daemon.background(sandbox, command);
  const [socket] = await connected;
  // The server has its end before the guest's `connect` has returned.
  await once(socket, "readable");
  socket.read(1);
  const failure = new Promise((resolve) => socket.on("error", ({ code }) => resolve(code)));
  const output = (from = sandbox) =>
    until(async () => /.*status \d+/s.exec(String(await daemon.read(from, `/tmp/out${port}`)))?.[0]);
  return { socket, failure, output };
}

async function suspend(sandbox = id) {
  await daemon.patch(`sandboxes/${sandbox}`, { autoSuspendSecs: 1 });
  expect(await daemon.reaches(sandbox, "PAUSED")).toMatchObject({ pausedBy: "idle" });
  await daemon.patch(`sandboxes/${sandbox}`, { autoSuspendSecs: 0 });
}

function serveFiles(request, response) {
  const { pathname } = new URL(request.url, "http://x");
  if (pathname === "/where") return response.end(`${request.socket.localAddress.replace("::ffff:", "")}\n`);
  const path = join(files, pathname);
  if (existsSync(path)) response.end(readFileSync(path));
  else response.writeHead(404).end();
}

beforeAll(async () => {
  await ensurePackages(["git", "openssl"]);
  await outside.start(NAMES, ["--cname=alias.test,two.test", `--txt-record=long.test,${LONG_TEXT}`]);
  daemon = outside.daemon;
  mkdirSync(files);
  const subject = ["-subj", "/CN=one.test", "-addext", "subjectAltName=DNS:one.test,DNS:neighbour.test"];
  const keyPair = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "key", "-out", "cert"];
  execFileSync("openssl", ["req", "-x509", ...subject, ...keyPair], { cwd: files, stdio: "ignore" });
  const [key, cert] = ["key", "cert"].map((name) => readFileSync(join(files, name)));
  for (const port of [80, 8080]) await outside.far.listen(httpServer(serveFiles), port);
  await outside.far.listen(httpsServer({ key, cert }, serveFiles), 443);
  id = await daemon.create({ autoSuspendSecs: 0 });
  await daemon.write(id, "/tmp/cert", cert);
});
afterAll(() => outside.destroy());

describe("unmodified programs", () => {
  test("curl downloads over TLS", async () => {
    const bytes = randomBytes(3_000_000);
    writeFileSync(join(files, "big"), bytes);
    expect(await daemon.sh(id, "curl -sS --cacert /tmp/cert https://one.test/big | sha256sum")).toContain(
      sha256(bytes),
    );
  });

  test("git clones from a mirror", async () => {
    const script = `git init -q repo && cd repo && echo mirrored > file && git add file &&
      git -c user.name=test -c user.email=test@example.com commit -qm first && git update-server-info`;
    execFileSync("sh", ["-c", script], { cwd: files, stdio: "ignore" });
    expect(await daemon.sh(id, "git clone -q http://two.test/repo/.git && cat repo/file")).toBe("mirrored");
  });

  test("apt downloads from a mirror", async () => {
    const control = "Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n";
    mkdirSync(join(files, "greeting/DEBIAN"), { recursive: true, mode: 0o755 });
    writeFileSync(join(files, "greeting/DEBIAN/control"), control);
    execFileSync("dpkg-deb", ["--build", "greeting"], { cwd: files });
    const deb = readFileSync(join(files, "greeting.deb"));
    const entry = `${control}Filename: greeting.deb\nSize: ${deb.length}\nSHA256: ${sha256(deb)}\n`;
    writeFileSync(join(files, "Packages"), entry);
    const script = `rm -f /etc/apt/sources.list.d/*; echo "deb [trusted=yes] http://two.test/ ./" >/etc/apt/sources.list
      cd /tmp && apt-get -qq update && apt-get -qq download greeting && sha256sum greeting*.deb`;
    expect(await daemon.sh(id, script, { user: "root" })).toContain(sha256(deb));
  });

  test("names and addresses of both families lead where they should, but not to a closed range", async () => {
    await expectReach({
      "ONE.test.": AT.one,
      "alias.test": AT.two,
      [AT.three]: AT.three,
      "six.test": AT.six,
      "listed.test": AT.three,
      "missing.test": "unknown",
      "one.test:81": "refused",
      "closed.test": "unknown",
      [AT.closed]: "refused",
    });
    await denied({ cause: "private", kind: "lookup", name: "closed.test" });
    await denied({ cause: "private", kind: "connection", address: AT.closed, port: 80 });
  });

  test("either side may close its half first", async () => {
    const digest = createServer({ allowHalfOpen: true }, async (socket) => {
      const chunks = [];
      socket.on("data", (chunk) => chunks.push(chunk)).on("end", () => socket.end(sha256(Buffer.concat(chunks))));
    });
    await outside.far.listen(digest, 6000);
    const script = `import socket
s = socket.create_connection(("one.test", 6000)); s.sendall(b"x" * 1000000); s.shutdown(socket.SHUT_WR)
print(s.makefile().read())`;
    expect(await daemon.sh(id, ["python3", "-Sc", script])).toBe(sha256("x".repeat(1_000_000)));

    const { socket } = await dial('said=$(cat <&3); echo "heard $said" >&3');
    socket.end("all of it");
    expect((await socket.toArray()).join("")).toBe("heard all of it\n");
  });

  test("the guest's own servers stay its own, and what is not carried fails at once", async () => {
    const script = `import socket, errno
def outcome(action):
    try: return action()
    except OSError as error: return errno.errorcode[error.errno]
server = socket.create_server(("", 80), family=socket.AF_INET6, dualstack_ipv6=True)
for host in ["localhost", "127.0.0.2", "::1", "0.0.0.0", "192.0.0.2", socket.gethostname()]:
    client = socket.create_connection((host, 80)); server.accept()[0].send(b"own"); print(client.recv(9).decode())
client = socket.create_connection(("${AT.one}", 80)); client.send(b"GET /where HTTP/1.0\\r\\n\\r\\n")
print(client.makefile().read().split()[-1])
held = socket.create_connection(("${AT.one}", 8080)); socket.socket().bind(("", 8080)); socket.socket().bind(("", 4))
udp = socket.socket(type=socket.SOCK_DGRAM); udp.connect(("${AT.one}", 123)); udp.send(b"x")
print(outcome(lambda: udp.recv(9)))
for host in ["${AT.one}", "192.0.0.1"]:
    icmp = socket.socket(type=socket.SOCK_RAW, proto=1); icmp.sendto(bytes([8, 0, 247, 255, 0, 0, 0, 0]), (host, 0))
    print("ICMP type", icmp.recv(99)[20])`;
    const lines = (await daemon.sh(id, ["python3", "-Sc", script], { user: "root" })).split("\n");
    expect(lines).toEqual([...Array(6).fill("own"), AT.one, "ECONNREFUSED", "ICMP type 3", "ICMP type 0"]);
  });

  test("a long record of another type arrives whole, over TCP", async () => {
    const script = `import ctypes
answer = ctypes.create_string_buffer(4096)
length = ctypes.CDLL(None).res_query(b"long.test", 1, 16, answer, 4096)
print(answer.raw[:length].hex())`;
    const answer = Buffer.from(await daemon.sh(id, ["python3", "-Sc", script]), "hex");
    for (const text of LONG_TEXT) expect(answer.includes(text)).toBe(true);
  });
});

describe("connect", () => {
  /** Open to guests, and on the outside's network, but no host has it unless a test gives it one. */
  const NOBODY = "198.51.100.14";

  /** Makes the daemon's packets to NOBODY vanish, until the function that it returns gives the address a host. */
  async function silence() {
    await outside.near.ip(`neighbour replace ${NOBODY} lladdr 02:00:00:00:00:01 dev eth0`);
    return async () => {
      await outside.far.ip(`address replace ${NOBODY}/24 dev eth0`);
      await outside.near.ip(`neighbour delete ${NOBODY} dev eth0`);
    };
  }

  test("has the outcome that it has on the daemon's host, by way of eth0", async () => {
    await outside.near.ip("route add unreachable 198.51.100.15", "route add throw 198.51.100.10");
    await outside.near.ip("route add unreachable 2001:db8::13");
    await silence();
    const script = `import errno, socket, sys
for target in sys.argv[1:]:
    host, port = target.rsplit(":", 1)
    try: print(socket.create_connection((host, port), 1 if host == "${NOBODY}" else 60).getsockname()[0])
    except OSError as error: print(errno.errorcode.get(error.errno, error))
print(*[line.split()[0] for line in open("/proc/net/route") if line.split()[1] == "00000000"])`;
    const expected = {
      [`${AT.one}:80`]: "192.0.0.2",
      [`${AT.six}:80`]: "fd74:6f72:706f::2",
      [`${AT.one}:81`]: "ECONNREFUSED",
      [`${AT.six}:81`]: "ECONNREFUSED",
      [`${AT.closed}:80`]: "ECONNREFUSED",
      "198.51.100.15:80": "EHOSTUNREACH",
      "2001:db8::13:80": "EHOSTUNREACH",
      "198.51.100.10:80": "ENETUNREACH",
      [`${NOBODY}:80`]: "timed out",
    };
    const lines = (await daemon.sh(id, ["python3", "-Sc", script, ...Object.keys(expected)])).split("\n");
    expect(lines).toEqual([...Object.values(expected), "eth0"]);
  });

  test("lets curl move on from addresses that fail", async () => {
    const resolve = `--resolve any.test:80:${AT.closed},198.51.100.15,${AT.two}`;
    expect(await daemon.sh(id, `curl -sS ${resolve} http://any.test/where`)).toBe(AT.two);
  });

  test("keeps a wait-for-port loop waiting until the port is open", async () => {
    const loop = `until (: </dev/tcp/one.test/6003) 2>/dev/null; do echo waiting; sleep 0.1; done; echo open`;
    await daemon.background(id, `exec >/tmp/loop; ${loop}`);
    const said = () => daemon.read(id, "/tmp/loop").then(String, () => "");
    await until(async () => (await said()).length > 10);
    expect(await said()).toMatch(/^(waiting\n)+$/);
    await outside.far.listen(
      createServer((socket) => socket.on("error", () => {}).end()),
      6003,
    );
    await until(async () => (await said()).endsWith("open\n"));
  });

  test("that is waiting goes on through a suspend and in a fork, and its answer wakes the sandbox", async () => {
    const answer = await silence();
    const server = await outside.far.listen(createServer(), 6004);
    const heard = [];
    server.on("connection", (socket) => socket.on("error", () => {}).on("data", (text) => heard.push(`${text}`)));
    await daemon.background(id, `exec 3<>/dev/tcp/${NOBODY}/6004; hostname >&3`);
    await suspend();
    await answer();
    await expect.poll(() => heard, { timeout: 100_000 }).toEqual([`${id}\n`]);

    const answerAgain = await silence();
    await daemon.background(id, `exec 3<>/dev/tcp/${NOBODY}/6004; hostname >&3`);
    await until(async () => (await daemon.sh(id, "cat /proc/net/tcp")).includes(":1774 02"));
    const [fork] = (await daemon.post(`sandboxes/${id}/fork`)).items;
    await answerAgain();
    await until(() => heard.length === 3, 100_000);
    expect(heard.slice(1).sort()).toEqual([`${id}\n`, `${fork.id}\n`].sort());
    await daemon.remove(fork.id);
  });
});

describe("policies", () => {
  test("rules are cleaned, at creation too, and a bad one changes nothing", async () => {
    const policy = { allow: ["one.test:443", "*.wild.test"] };
    expect(await setPolicy({ allow: [" One.Test.:443 ", "*.WILD.test"] })).toEqual(policy);
    const refusal = { status: 422, message: expect.stringContaining("https://one.test/") };
    await expect(setPolicy({ allow: ["https://one.test/"] })).rejects.toMatchObject(refusal);
    await expect(daemon.create({ egress: { deny: ["https://one.test/"] } })).rejects.toMatchObject(refusal);
    expect(await daemon.get(`sandboxes/${id}/egress`)).toEqual(policy);
  });

  test("an empty allowlist blocks everything, DNS included, but the sandbox knows its own name", async () => {
    await setPolicy({ allow: [] });
    await expectReach({ "secret.one.test": "unknown", [AT.one]: "refused" });
    expect(await daemon.sh(id, "getent ahostsv4 $HOSTNAME app.localhost")).toMatch(/^(127\.0\.0\.1 .*\n?){6}$/);
    expect(outside.dnsLog).not.toContain("secret");
    await denied({ cause: "policy", kind: "lookup", name: "secret.one.test" });
  });

  test("an allowlist admits its names, wildcards, ranges and ports, and no name leads elsewhere", async () => {
    await setPolicy({ allow: ["one.test:80", "*.wild.test", `${AT.two}/32:8080`] });
    await expectReach({
      "one.test": AT.one,
      "one.test:8080": "refused",
      "a.wild.test:8080": AT.three,
      "wild.test": "unknown",
      [`${AT.two}:8080`]: AT.two,
      [`${AT.two} one.test`]: "refused",
      "one.test neighbour.test": "reset",
    });
    await denied({ cause: "policy", kind: "connection", name: "neighbour.test", address: AT.one, port: 80 });
  });

  test("a denylist stops a name, its aliases and its address, but not its neighbours", async () => {
    await setPolicy({});
    await expectReach({ "two.test": AT.two });
    await setPolicy({ deny: ["two.test", "neighbour.test", `${AT.three}:80`] });
    await expectReach({
      "two.test": "unknown",
      "alias.test": "unknown",
      [AT.two]: "refused",
      "one.test": AT.one,
      "a.wild.test": "refused",
      "a.wild.test:8080": AT.three,
    });
    const curl = (name) => `curl -s --cacert /tmp/cert --resolve ${name}:443:${AT.one} https://${name}/where`;
    expect(await daemon.sh(id, `${curl("neighbour.test")} || echo refused; ${curl("one.test")}`)).toBe(
      `refused\n${AT.one}`,
    );
  });

  test("exceptions win over a denylist, and open no closed range", async () => {
    await setPolicy({ deny: ["198.51.100.0/24"], except: ["one.test", AT.closed] });
    await expectReach({ "one.test": AT.one, "two.test": "refused", "six.test": AT.six, [AT.closed]: "refused" });
  });

  test("a new policy cuts the connections that it does not allow, and only those", async () => {
    await setPolicy({});
    const kept = await dial("head -n1 <&3");
    const cut = await dial("cat <&3", { host: "two.test" });
    await setPolicy({ allow: ["one.test"] });
    expect(await cut.failure).toBe("ECONNRESET");
    expect(await cut.output()).toMatch(/reset by peer\nstatus 1/);
    kept.socket.end("still here\n");
    expect(await kept.output()).toBe("still here\nstatus 0");
  });

  test("a policy replaced during a pause holds from the first byte, in forks too", async () => {
    await setPolicy({});
    let arrived = 0;
    const counter = createServer((socket) => socket.on("error", () => {}).end(`${++arrived}\n`));
    await outside.far.listen(counter, 6001);
    await daemon.background(id, `until [ -e /tmp/stop ]; do read -r </dev/tcp/${AT.two}/6001; done 2>/dev/null`);
    await until(() => arrived > 3);
    await daemon.pause(id);
    await setPolicy({ deny: [AT.two] });
    const before = arrived;
    await daemon.resume(id);
    const [fork] = (await daemon.post(`sandboxes/${id}/fork`)).items;
    await until(async () => (await denials(fork.id)).length > 0);
    await daemon.remove(fork.id);
    await denied({ cause: "policy", address: AT.two, port: 6001 });
    await daemon.write(id, "/tmp/stop", "");
    expect(arrived).toBe(before);
  });

  test("an address looked up earlier works in a fork and after a restart, and follows its name", async () => {
    const policy = await setPolicy({ allow: ["*.wild.test"] });
    await expectReach({ "a.wild.test": AT.three, "moves.wild.test": AT.two });
    await outside.setNames({ ...NAMES, "moves.wild.test": AT.three });
    const [fork] = (await daemon.post(`sandboxes/${id}/fork`)).items;
    const expected = { [AT.three]: AT.three, [AT.two]: AT.three, [AT.one]: "refused" };
    await expectReach(expected, fork.id);
    await daemon.remove(fork.id);
    await daemon.restart("SIGKILL");
    await expectReach(expected);
    expect(await daemon.get(`sandboxes/${id}/egress`)).toEqual(policy);
  });

  test("resolvers that are given replace the host's, and one that is down is passed over", async () => {
    await daemon.restart("SIGTERM", { TORPOR_DNS_SERVERS: `${AT.dns}:54, ${AT.dns}` });
    await setPolicy({});
    await expectReach({ "one.test": AT.one, "listed.test": "unknown" });
  });
});

describe("connections", () => {
  beforeAll(() => setPolicy({}));

  test("a guest that waits on a slow server is suspended, and the answer wakes it with no byte lost", async () => {
    const { socket } = await dial(
      "for round in 1 2; do head -c 1000000 <&3 | sha256sum >&3; done; cat <&3; echo end >&3",
    );
    for (const bytes of [randomBytes(1_000_000), randomBytes(1_000_000)]) {
      await suspend();
      socket.write(bytes);
      expect(String(await once(socket, "data"))).toContain(sha256(bytes));
    }
    await suspend();
    socket.end();
    expect(String(await once(socket, "data"))).toBe("end\n");
  });

  test("a policy replaced during a suspend cuts the connection without waking the sandbox", async () => {
    const { failure, output } = await dial("cat <&3");
    await suspend();
    await setPolicy({ allow: [] });
    expect(await failure).toBe("ECONNRESET");
    expect(await daemon.sandbox(id)).toMatchObject({ status: "PAUSED", transition: null });
    expect(await output()).toMatch(/reset by peer/);
    await setPolicy({});
  });

  test("a pause by the user resets both ends, and new connections work after the resume", async () => {
    const { failure, output } = await dial("cat <&3");
    await daemon.pause(id);
    expect(await failure).toBe("ECONNRESET");
    await daemon.resume(id);
    expect(await output()).toMatch(/reset by peer\nstatus 1/);
    await expectReach({ "one.test": AT.one });
  });

  test("a fork gets a reset, while its parent misses nothing", async () => {
    const { socket, output } = await dial("cat <&3");
    let sent = "";
    let count = 0;
    const timer = setInterval(() => {
      sent += `${++count}\n`;
      socket.write(`${count}\n`);
    }, 10);
    await until(() => count > 5);
    const [fork] = (await daemon.post(`sandboxes/${id}/fork`)).items;
    const inFork = await output(fork.id).finally(() => clearInterval(timer));
    expect(inFork).toMatch(/reset by peer\nstatus 1$/);
    await daemon.remove(fork.id);
    socket.end();
    expect(await output()).toBe(`${sent}status 0`);
  });

  test("a reader that stalls, at either end, stalls the writer and not the daemon's memory", async () => {
    const { socket } = await dial("{ cat /dev/zero >&3 & echo $! >/tmp/writer; wait; }");
    const chunk = Buffer.alloc(64 * 1024);
    let written = 0;
    const flood = () =>
      socket.write(chunk, (error) => {
        written += chunk.length;
        if (!error) flood();
      });
    flood();
    // Only a connection on which nothing moves lets the sandbox sleep.
    await suspend();
    const [, read] = /wchar: (\d+)/.exec(await daemon.sh(id, "cat /proc/$(</tmp/writer)/io"));
    // Kernel buffers along the way hold a few MiB each.
    for (const bytes of [written, Number(read)]) expect(bytes).toBeLessThan(48 * 2 ** 20);
    expect(written).toBeGreaterThan(0);
    socket.resetAndDestroy();
  });

  test("connections that nobody reads hold up no other, and lose nothing", async () => {
    const bytes = randomBytes(600_000);
    await outside.far.listen(
      createServer((socket) => socket.on("error", () => {}).end(bytes)),
      6005,
    );
    const script = `import socket, zlib
held = [socket.create_connection(("${AT.one}", 6005)) for _ in range(80)]
print(*{zlib.crc32(s.makefile("rb").read()) for s in reversed(held)})`;
    expect(await daemon.sh(id, ["python3", "-Sc", script])).toBe(`${crc32(bytes)}`);
  });

  test("a reset that comes right behind data is not taken for the end of it", async () => {
    const { socket, output } = await dial("cat <&3");
    // The daemon then finds both at once.
    daemon.process.kill("SIGSTOP");
    await new Promise((resolve) => socket.write("half ", resolve));
    await once(socket.resetAndDestroy(), "close").finally(() => daemon.process.kill("SIGCONT"));
    expect(await output()).toMatch(/reset by peer\nstatus 1$/);
  });

  test("a guest that loses, repeats and reorders packets both ways still sends and gets every byte", async () => {
    await outside.far.listen(
      createServer({ allowHalfOpen: true }, (socket) => socket.on("error", () => {}).pipe(socket)),
      6006,
    );
    const faults = "netem loss 4% duplicate 2% delay 2ms reorder 95% seed 5";
    const script = `set -e; ip link add name in type ifb; ip link set in up
      trap 'tc qdisc del dev eth0 ingress; tc qdisc del dev eth0 root; ip link del in' EXIT
      tc qdisc add dev eth0 ingress; tc filter add dev eth0 ingress matchall action mirred egress redirect dev in
      for device in eth0 in; do tc qdisc add dev $device root ${faults}; done
      head -c 400000 /dev/urandom >/tmp/sent
      for host in ${AT.one} ${AT.six}; do nc -N $host 6006 </tmp/sent | cmp - /tmp/sent; done
      tc -s qdisc | grep -c 'dropped [1-9]'`;
    expect(await daemon.sh(id, script, { user: "root" })).toBe("2");
  });

  test("a daemon that is killed while it lags behind an upload leaves resets, and a network that works", async () => {
    const readers = [];
    for (const host of [AT.six, `::ffff:${AT.one}`]) readers.push(await dial("cat <&3", { host }));
    const { socket, output } = await dial("cat /dev/zero >&3");
    socket.resume();
    await until(() => socket.bytesRead > 8 * 2 ** 20);
    daemon.process.kill("SIGSTOP");
    // The guest needs a moment to fill the socket that the daemon no longer reads.
    await sleep(500);
    await daemon.restart("SIGKILL");
    for (const said of [output, ...readers.map((each) => each.output)]) expect(await said()).toMatch(/reset by peer/);
    await expectReach({ "one.test": AT.one });
  });

  test("2,100 connections opened at once each get their own bytes", async () => {
    await outside.far.listen(
      createServer((socket) => socket.on("error", () => {}).pipe(socket)),
      6002,
    );
    const script = `import socket
held = [socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK) for _ in range(2100)]
for s in held: s.connect_ex(("${AT.one}", 6002))
for i, s in enumerate(held): s.setblocking(True); s.send(b"%d" % i)
print(*(s.recv(9).decode() for s in held))`;
    expect(await daemon.sh(id, ["python3", "-Sc", script])).toBe([...Array(2100).keys()].join(" "));
  });
});
