import { randomUUID } from "node:crypto";
import { readdirSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import { Process } from "../../src/engine/qemu/processes.ts";
import { blobsOf } from "../../src/engine/state.ts";
import { run } from "../../src/host/programs.ts";
import { until } from "../support/api.ts";
import { useDaemon } from "../support/suite.ts";
import { audit } from "./support/audit.ts";
import { breakSession, onChannel, writeThenBreakSession } from "./support/channel.ts";
import { Witness } from "./support/witness.ts";

const SMALL = { memoryMiB: 192, diskGiB: 2 };
const isRoot = process.getuid() === 0;
const daemon = useDaemon({ TORPOR_LOG_LEVEL: "debug" });
let neighbour;

test("secrets stay out of the log, process arguments and the templates that accounts share", async () => {
  const [{ apiKey }, secret] = [await daemon.post("accounts", { name: "tenant" }), randomUUID()];
  const tenant = daemon.as(apiKey);
  // The first of its shape, so the template is built during this very request.
  const id = await tenant.create({ ...SMALL, env: { TOKEN: secret } });
  expect(await tenant.sh(id, `echo ${secret} $TOKEN $MORE | tee token`, { env: { MORE: secret } })).toContain(secret);
  await expect(tenant.exec(id, [secret])).rejects.toThrow(secret);
  const processes = daemon.vms().flatMap(({ pids }) => pids);
  const shown = processes.flatMap((pid) => ["cmdline", "environ"].map((file) => readFileSync(`/proc/${pid}/${file}`)));
  await tenant.pause(id);

  const state = daemon.stateOf(id);
  const holding = blobsOf(state).filter((blob) => readFileSync(state.path(blob)).includes(secret));
  expect(holding.map(({ shared }) => shared)).toEqual([undefined, undefined]);
  const visible = [JSON.stringify(daemon.log), readFileSync(`/proc/${daemon.process.pid}/cmdline`), ...shown].join();
  for (const hidden of [secret, apiKey, daemon.key]) expect(visible).not.toContain(hidden);
  await tenant.remove(id);
});

test("only its owner can read the home", () => {
  const paths = [daemon.home, ...readdirSync(daemon.home).map((name) => join(daemon.home, name))];
  expect(paths.filter((path) => statSync(path).mode & 0o077)).toEqual([]);
});

describe("QEMU's jail", () => {
  let pids;
  const status = (pid) => readFileSync(`/proc/${pid}/status`, "utf8");
  const uidOf = (pid) => /Uid:\s+(\d+)/.exec(status(pid))[1];

  /** In the namespaces of a sandbox's QEMU, as its user. */
  async function inside(script: string) {
    const as = isRoot ? ["-S", uidOf(pids[0]), "-G", uidOf(pids[0])] : ["--user", "--preserve-credentials"];
    return String(await run("nsenter", ["-t", `${pids[0]}`, "-m", "-p", "-n", "-i", ...as, "sh", "-c", script])).trim();
  }

  beforeAll(async () => {
    neighbour = await Witness.start(daemon, SMALL);
    pids = [await daemon.create(SMALL), neighbour.id].map((id) => daemon.pidOf(id));
  });

  test("holds the system's programs and this VM's files, and nothing else", async () => {
    const files = await inside("find / -path /usr -prune -o ! -type d ! -type l -print");
    const others = ["/dev/null", "/dev/kvm", "/etc/ld.so.cache", "/proc/sys/vm/overcommit_memory"];
    expect(
      files
        .split("\n")
        .filter((path) => !others.includes(path))
        .sort(),
    ).toEqual([
      ...["/vm/ro/image.0", "/vm/ro/image.1", "/vm/ro/memory"],
      ...["/vm/rw/card", "/vm/rw/channel", "/vm/rw/devices", "/vm/rw/disk0", "/vm/rw/qmp"],
    ]);
    expect(readFileSync(`/proc/${pids[0]}/net/dev`, "utf8").match(/\w+(?=:)/g)).not.toContain("eth0");
    expect(await inside(`kill -0 ${pids[1]} 2>&1; true`)).toMatch(/No such process/);
  });

  test("cannot change the files that it shares", async () => {
    const ways = ['true >> "$file"', 'chmod 666 "$file"', 'rm -f "$file"', 'ln "$file" /vm/rw/link'];
    const tries = ways.map((way) => `(${way}) 2>/dev/null && echo done || echo refused;`).join(" ");
    expect(await inside(`for file in /vm/ro/*; do ${tries} done | uniq -c`)).toBe("12 refused");
    const writable = readdirSync(`/proc/${pids[0]}/fdinfo`)
      .map((fd) => readFileSync(`/proc/${pids[0]}/fdinfo/${fd}`, "utf8"))
      .filter((info) => /flags:\s+\d+[12]\n/.test(info));
    const memory = statSync(`/proc/${pids[0]}/root/vm/ro/memory`).ino;
    expect(writable.filter((info) => info.includes(`ino:\t${memory}\n`))).toEqual([]);
  });

  test("has no privileges, and under root a user and limits of its own", () => {
    expect(status(pids[0])).toMatch(/CapPrm:\s+0+\n.*NoNewPrivs:\s+1\n.*Seccomp:\s+2\n/s);
    expect(new Set([`${process.getuid()}`, ...pids.map(uidOf)]).size).toBe(isRoot ? 3 : 1);
    const { unlimited = [] } = daemon.log.find((entry) => entry.unlimited) ?? {};
    const cgroups = readFileSync(`/proc/${pids[0]}/cgroup`, "utf8").matchAll(/:(\w*)[\w,]*:(.*\/torpor-vm\w+)$/gm);
    const limits = [...cgroups].flatMap(([, hierarchy, path]) => {
      const cgroup = join("/sys/fs/cgroup", hierarchy, path);
      const files = readdirSync(cgroup).filter((name) => /^(memory.(max|limit_in_bytes)|pids.max)$/.test(name));
      return files.map((name) => [name.split(".")[0], Number(readFileSync(join(cgroup, name), "utf8"))]);
    });
    const wanted = Object.entries({ memory: (192 + 2 + 1024) * 2 ** 20, pids: 256 });
    expect(limits.sort()).toEqual(wanted.filter(([name]) => !unlimited.includes(name)));
  });
});

describe.concurrent("a guest's misdeeds stay its own, and it can be paused and deleted", () => {
  const printed = (text) => async (_, command) => {
    for await (const { data } of daemon.events("GET", `${command}/output`)) if (`${data}`.includes(text)) return;
    expect.unreachable();
  };
  async function caughtLying(id, command) {
    await breakSession(daemon, command);
    expect(await daemon.sh(id, "echo again")).toBe("again");
  }
  /** A guest that is thrashing may not answer at all. */
  function keepsBusy(id) {
    const qemu = new Process(daemon.pidOf(id));
    return until(() => qemu.cpuMs() > 3000, 200_000);
  }
  const checks = { last: Promise.resolve() };

  test.for([
    ["a fork bomb", ["sh", "-c", "bomb() { bomb | bomb; }; bomb"], keepsBusy],
    ["filling memory", "tail /dev/zero; echo status $?; cat /dev/zero > /dev/shm/full", printed("status 137")],
    ["filling the disk", "fallocate -l 3G full; yes > more", printed("No space")],
    ["a flood of output", "yes", (_, command) => until(async () => (await daemon.get(command)).outputStart > 0)],
    ["an agent that sends garbage", onChannel('os.write(port, b"garbage" * 100)'), caughtLying],
    [
      "an agent that answers what was not asked",
      onChannel('os.write(port, struct.pack("<IIIiB", 0xa5, 99999, 0, 0, 0x5a))'),
      caughtLying,
    ],
    [
      "an agent that hangs",
      "cd /sys/fs/cgroup; mkdir ice; echo 1 > ice/cgroup.procs; echo 1 > ice/cgroup.freeze",
      (id) =>
        until(() =>
          daemon.call("GET", `sandboxes/${id}/commands`, undefined, { signal: AbortSignal.timeout(2000) }).then(
            () => false,
            () => true,
          ),
        ),
    ],
  ])("%s", async ([, script, isUnderWay]) => {
    const id = await daemon.create(SMALL);
    const command = await daemon.background(id, script, { user: "root", openStdin: true });
    await isUnderWay(id, `sandboxes/${id}/commands/${command.id}`);
    checks.last = checks.last.then(() => neighbour.check());
    await checks.last;
    expect(await daemon.pause(id)).toMatchObject({ status: "PAUSED" });
    expect(await daemon.remove(id)).toMatchObject({ status: "TERMINATED" });
  });

  test("a checkpoint has the unsynced files of a guest whose session has broken", async () => {
    const id = await daemon.create(SMALL);
    await writeThenBreakSession(daemon, id, "/unsynced");
    const checkpoint = await daemon.post(`sandboxes/${id}/checkpoints`);
    const restored = await daemon.create({ checkpointId: checkpoint.id });
    expect(await daemon.sh(restored, "cat /unsynced")).toBe("kept");
    await Promise.all([daemon.remove(id), daemon.remove(restored)]);
  });

  test("an agent that is killed takes only the unsaved memory with it", async () => {
    const id = await daemon.create(SMALL);
    await daemon.sh(id, "echo kept > file; sync");
    const wipeItsStack = `import re
start, end = (int(at, 16) for at in re.search(r"(\\w+)-(\\w+).*stack", open("/proc/1/maps").read()).groups())
input(); memory = open("/proc/1/mem", "wb", 0); memory.seek(start); memory.write(bytes(end - start))`;
    const command = await daemon.background(id, ["python3", "-c", wipeItsStack], { user: "root", openStdin: true });
    await daemon.post(`sandboxes/${id}/commands/${command.id}/stdin`, "\n").catch(() => {});
    expect((await daemon.reaches(id, "ERROR")).errorMessage).toMatch(/the guest crashed/);
    await daemon.resume(id);
    expect(await daemon.sh(id, "cat file")).toBe("kept");
    await daemon.remove(id);
  });
});

test("nothing is left of them", async () => {
  await neighbour.check();
  await audit(daemon);
});

test("every string, list and number that a request can hold has a stated limit", async () => {
  const document = await daemon.get("openapi.json");
  const unbounded = new Set();
  function walk(schema, where) {
    if (schema.$ref) return walk(document.components.schemas[schema.$ref.split("/").at(-1)], where);
    const [type] = [schema.type].flat();
    const limit = { string: "maxLength", array: "maxItems", number: "maximum", integer: "maximum" }[type];
    if (limit && !(limit in schema) && !schema.enum && !("const" in schema)) unbounded.add(where);
    for (const [name, each] of Object.entries(schema.properties ?? {})) walk(each, name);
    for (const each of [schema.items, schema.additionalProperties, schema.anyOf, schema.oneOf].flat())
      each && walk(each, where);
  }
  for (const { requestBody } of Object.values(document.paths).flatMap(Object.values)) {
    walk(requestBody?.content["application/json"]?.schema ?? {}, "body");
  }
  // Input is bounded by the size of a body alone.
  expect([...unbounded]).toEqual(["stdin"]);
  const tooLong = daemon.exec(neighbour.id, "cat", { stdin: "x".repeat(16 * 2 ** 20) });
  await expect(tooLong).rejects.toMatchObject({ code: "too_large" });
});
