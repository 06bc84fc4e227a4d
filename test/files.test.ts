import { createHash, randomBytes } from "node:crypto";
import { beforeAll, expect, test } from "vitest";
import { until } from "./support/api.ts";
import { MIB, ROOT, range, refused } from "./support/checks.ts";
import { useDaemon } from "./support/suite.ts";

const daemon = useDaemon();
let id;
beforeAll(async () => {
  id = await daemon.create();
});

const at = (action, path, more = {}) => `sandboxes/${id}/files${action}?${new URLSearchParams({ path, ...more })}`;
const stat = (path, more?) => daemon.get(at("/stat", path, more));
const names = async (path) => (await daemon.get(at("/list", path))).items.map(({ name }) => name);
const text = async (path) => String(await daemon.read(id, path));
const md5 = (bytes) => createHash("md5").update(bytes).digest("hex");

/** An upload that has sent 1 MiB into the guest and sends no more. */
async function stalledUpload(path) {
  const caller = new AbortController();
  async function* body() {
    yield Buffer.alloc(MIB);
    await new Promise((resolve) => caller.signal.addEventListener("abort", resolve));
  }
  const ended = daemon.call("PUT", at("", path), body(), { signal: caller.signal }).catch((error) => error);
  await until(async () => (await drafts()) === "1");
  return { caller, ended };
}

const drafts = () => daemon.sh(id, "ls -l /proc/1/fd | grep -c deleted || true", ROOT);

test("files of every size round the chunk's come back whole", async () => {
  for (const size of [0, 1, 256 * 1024 - 1, 256 * 1024, 256 * 1024 + 1, 3 * 256 * 1024, 24 * MIB + 7]) {
    const bytes = randomBytes(size);
    expect((await daemon.write(id, "sizes/deep/file", bytes)).size).toBe(size);
    expect(md5(await daemon.read(id, "/home/user/sizes/deep/file"))).toBe(md5(bytes));
    expect(await daemon.sh(id, "md5sum < sizes/deep/file")).toContain(md5(bytes));
  }
});

test("a body is bytes whatever its content type says", async () => {
  for (const type of ["application/json", "application/x-www-form-urlencoded", "multipart/form-data", "nonsense"]) {
    await daemon.call("PUT", at("", "typed"), "{ a=1 &", { headers: { "content-type": type } });
    expect(await text("typed")).toBe("{ a=1 &");
  }
});

test("an upload that is cut leaves the old file, and nothing else", async () => {
  await daemon.write(id, "cut/old", "old");
  for (const path of ["cut/old", "cut/new"]) {
    const { caller, ended } = await stalledUpload(path);
    expect(await names("cut")).toEqual(["old"]);
    caller.abort();
    await ended;
    await until(async () => (await drafts()) === "0");
  }
  expect([await names("cut"), await text("cut/old")]).toEqual([["old"], "old"]);
});

test("a pause ends an upload that is waiting for its client, and leaves nothing", async () => {
  const { caller, ended } = await stalledUpload("paused/new");
  await daemon.pause(id);
  const timer = setTimeout(() => caller.abort(), 30_000);
  const error = await ended;
  clearTimeout(timer);
  caller.abort();
  await daemon.resume(id);
  expect(error).toMatchObject({ code: "sandbox_paused" });
  expect([await names("paused"), await drafts()]).toEqual([[], "0"]);
});

test("a download that a pause cuts never passes for the whole file", async () => {
  await daemon.sh(id, "truncate -s 1G sparse");
  const response = await daemon.fetch("GET", at("", "sparse"));
  await daemon.pause(id);
  await daemon.resume(id);
  await expect(response.arrayBuffer()).rejects.toThrow("terminated");
});

test("an upload that does not fit says so, and leaves the old file", async () => {
  // The one small file system that every guest has.
  const small = "/run/torpor/small";
  await daemon.call("PUT", at("", `${small}/f`, ROOT), "old");
  await refused(daemon.call("PUT", at("", `${small}/f`, ROOT), Buffer.alloc(4 * MIB)), "disk_full", small);
  expect([await names(small), await text(`${small}/f`)]).toEqual([["f"], "old"]);
});

test("calls have the user's permissions", async () => {
  await daemon.call("PUT", at("", "/etc/secret", { ...ROOT, mode: "600" }), "s");
  expect(await stat("/etc/secret")).toMatchObject({ uid: 0, mode: 0o600, type: "file", size: 1 });
  await refused(daemon.read(id, "/etc/secret"), "permission_denied", "/etc/secret");
  await refused(daemon.write(id, "/etc/secret", "x"), "permission_denied");
  await refused(daemon.write(id, "/etc/new/file", "x"), "permission_denied");
  await refused(daemon.delete(at("", "/etc/secret")), "permission_denied");
  await refused(daemon.get(at("/list", "/root")), "permission_denied");
  await refused(daemon.post(`sandboxes/${id}/files/move`, { from: "/etc/secret", to: "mine" }), "permission_denied");
  expect(await (await daemon.fetch("GET", at("", "/etc/secret", ROOT))).text()).toBe("s");
  expect(await daemon.write(id, "~/owned/file", "x")).toMatchObject({ uid: 1000, gid: 1000, mode: 0o644 });
  expect((await stat("owned")).uid).toBe(1000);
});

test("a replaced file keeps its owner and mode", async () => {
  await daemon.call("PUT", at("", "run.sh", { mode: "0755" }), "#!/bin/sh\necho one");
  await daemon.call("PUT", at("", "/home/user/run.sh", ROOT), "#!/bin/sh\necho two");
  expect(await stat("run.sh")).toMatchObject({ uid: 1000, mode: 0o755 });
  expect(await daemon.sh(id, ["./run.sh"])).toBe("two");
});

test("reads and writes follow a symlink; stat and remove do not", async () => {
  await daemon.sh(id, "mkdir -p links/dir; cd links; ln -s dir/target file; ln -s dir folder; ln -s loop loop");
  await daemon.write(id, "links/file", "through");
  expect([await text("links/dir/target"), await text("links/folder/target")]).toEqual(["through", "through"]);
  expect(await stat("links/file")).toMatchObject({ type: "symlink", target: "dir/target" });
  await refused(daemon.write(id, "links/loop", "x"), "invalid_request", "symbolic links");
  await refused(daemon.read(id, "links/loop"), "invalid_request", "symbolic links");
  await daemon.delete(at("", "links/folder/", { recursive: "true" }));
  expect([await names("links"), await names("links/dir")]).toEqual([["dir", "file", "loop"], ["target"]]);
});

test("odd names stay as they are", async () => {
  const odd = [" a b ", "-rf", "$(touch x)", "line\nend", "quo'\"te", "100%+&#?=", "é✓😀", "e\u0301", "x".repeat(255)];
  for (const name of odd) await daemon.write(id, `odd/${name}`, name);
  expect((await names("odd")).sort()).toEqual(odd.toSorted());
  for (const name of odd) expect(await text(`odd/${name}`)).toBe(name);
  await daemon.sh(id, "touch odd/$'\\xff\\xfe'");
  await daemon.delete(at("", "odd", { recursive: "true" }));
  await refused(stat("odd"), "not_found");
});

test("a directory lists in pages, however long its path", async () => {
  const path = `/tmp/${Array(15).fill("d".repeat(250)).join("/")}`;
  await daemon.post(`sandboxes/${id}/files/mkdir`, { path });
  await daemon.sh(id, "touch $(seq 250)", { cwd: path });
  const listed = [];
  for (let cursor = ""; cursor !== null; ) {
    const page = await daemon.get(at("/list", path, { limit: "100", cursor }));
    listed.push(...page.items.map(({ name }) => name));
    cursor = page.nextCursor;
  }
  expect(listed).toEqual(range(250).map(String).sort());
});

test("make, move and remove", async () => {
  const files = `sandboxes/${id}/files`;
  for (const _ of range(2)) expect((await daemon.post(`${files}/mkdir`, { path: "m/a/b" })).type).toBe("directory");
  await daemon.write(id, "m/a/b/f", "x");
  await refused(daemon.post(`${files}/mkdir`, { path: "m/a/b/f" }), "already_exists");
  expect((await daemon.post(`${files}/move`, { from: "m/a", to: "m/new/c" })).path).toBe("/home/user/m/new/c");
  expect(await text("m/new/c/b/f")).toBe("x");
  await refused(daemon.post(`${files}/move`, { from: "m/a", to: "m/made/x" }), "not_found");
  await refused(daemon.delete(at("", "m")), "conflict", "not empty");
  expect(await names("m")).toEqual(["new"]);
  await daemon.delete(at("", "m", { recursive: "true" }));
  await refused(daemon.delete(at("", "m")), "not_found");
});

test("a path at both of its limits is made", async () => {
  const parts = ["tmp", ...Array(14).fill("x".repeat(255)), ...Array(112).fill("bb")];
  const path = `/${parts.join("/")}/`.padEnd(4095, "f");
  await daemon.write(id, path, "deep");
  expect(await text(path)).toBe("deep");
});

test("what is not a file is refused at once, by name", async () => {
  await daemon.sh(id, "mkfifo fifo");
  for (const path of ["/tmp", "fifo", "/dev/zero"]) {
    await refused(daemon.read(id, path), "invalid_request", path);
    await refused(daemon.write(id, path, "x"), "invalid_request", path);
  }
  await refused(daemon.read(id, "missing"), "not_found", "/home/user/missing");
  await refused(daemon.write(id, "fifo/below", "x"), "invalid_request");
  await refused(daemon.write(id, "x".repeat(256), "x"), "invalid_request", "too long");
  await refused(daemon.write(id, "a/".repeat(200), "x"), "invalid_request", "128 parts");
  await refused(daemon.call("PUT", at("", "/sys/new", ROOT), "1"), "invalid_request", "/sys/new");
  for (const path of ["/", "/tmp/.", "/tmp/.."])
    await refused(daemon.delete(at("", path, { recursive: "true" })), "invalid_request", "own name");
  expect(await text("/proc/sys/kernel/hostname")).toBe(`${id}\n`);
});

test("racing writes to one path leave one of them, whole", async () => {
  const versions = range(6).map((n) => Buffer.alloc(600_000, n));
  await Promise.all(versions.map((bytes) => daemon.write(id, "race/file", bytes)));
  expect(versions.map(md5)).toContain(md5(await daemon.read(id, "race/file")));
  expect(await names("race")).toEqual(["file"]);
});
