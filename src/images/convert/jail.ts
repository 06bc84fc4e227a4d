import { mkdir, mkdtemp, rm } from "node:fs/promises";
import { join, resolve } from "node:path";
import { bubblewrap } from "../../engine/qemu/jail.ts";
import { type RunOptions, run } from "../../host/programs.ts";
import { MIB } from "../../schema/units.ts";

/** One conversion's private folder. Jailed programs see it as their working directory. */
export interface Workspace {
  dir: string;
  signal?: AbortSignal;
}

export interface JailOptions extends Pick<RunOptions, "env" | "input" | "onOutput"> {
  /** The only paths in the workspace that it may change; all of it by default. */
  writable?: string[];
  /** More arguments for bubblewrap. */
  grants?: string[];
}

const SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"];

const JAIL = [
  ["--unshare-all", "--die-with-parent", "--new-session"],
  // Root gets a user namespace too, but can do without one on a host that forbids them.
  process.getuid?.() === 0 ? [] : ["--unshare-user", "--uid", "0", "--gid", "0"],
  // Images hold files that even their owner may not read. In a user namespace this reaches only the caller's own files.
  ["--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE"],
  ["--dev", "/dev", "--size", String(16 * MIB), "--tmpfs", "/tmp"],
  SYSTEM.flatMap((path) => ["--ro-bind-try", path, path]),
].flat();

const ENV = {
  PATH: "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
  HOME: "/tmp",
  // A real chown to any id but 0 is an error in this namespace.
  FAKEROOTDONTTRYCHOWN: "1",
  EXT2FS_NO_MTAB_OK: "1",
};

/** Folders that an archive only implies get their mode from the umask, which must not be the daemon's. */
const WITH_UMASK = ["sh", "-c", 'umask 022 && exec "$@"', "sh"];

/** Runs a program that sees the host's programs, read-only, and the workspace; no other file and no network. */
export async function runJailed(workspace: Workspace, command: string[], options: JailOptions = {}): Promise<Buffer> {
  const { grants = [], writable = ["."], env, ...io } = options;
  const view = [
    ["--ro-bind", resolve(workspace.dir), "/work", "--chdir", "/work"],
    writable.flatMap((path) => ["--bind", resolve(workspace.dir, path), join("/work", path)]),
    [...grants, "--remount-ro", "/"],
  ].flat();
  const { signal } = workspace;
  return run(bubblewrap(), [...JAIL, ...view, "--", ...WITH_UMASK, ...command], {
    ...io,
    env: { ...ENV, ...env },
    signal,
  });
}

/** Removes a folder that may hold an image's files, which an ordinary user's plain `rm` often may not enter. */
export async function removeWorkDir(dir: string): Promise<void> {
  // If the jail fails, rm either copes or says why.
  await runJailed({ dir }, ["find", ".", "-mindepth", "1", "-delete"]).catch(() => {});
  await rm(dir, { recursive: true, force: true });
}

/** Only its owner may enter a workspace: the setuid programs in it are real. */
export async function inWorkspace<T>(parent: string, work: (workspace: Workspace) => Promise<T>): Promise<T> {
  await mkdir(parent, { recursive: true });
  const dir = await mkdtemp(join(parent, "convert-"));
  try {
    return await work({ dir });
  } finally {
    await removeWorkDir(dir);
  }
}
