import { resolve } from "node:path";
import { type RunOptions, run } from "../../programs.ts";

/** One conversion's private folder. Jailed programs see it as their working directory. */
export interface Workspace {
  dir: string;
  signal?: AbortSignal;
}

export interface JailOptions extends Pick<RunOptions, "input" | "onOutput"> {
  /** More arguments for bubblewrap. */
  grants?: string[];
}

const SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"];

const JAIL = [
  ["--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--die-with-parent", "--new-session"],
  // Images hold files that even their owner may not read. In a user namespace this reaches only the caller's own files.
  ["--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE"],
  ["--clearenv", "--setenv", "PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
  // A real chown to any id but 0 is an error in this namespace.
  ["--setenv", "FAKEROOTDONTTRYCHOWN", "1"],
  ["--dev", "/dev", "--size", String(16 * 2 ** 20), "--tmpfs", "/tmp"],
  SYSTEM.flatMap((path) => ["--ro-bind-try", path, path]),
].flat();

/** Runs a program that sees the host's programs, read-only, and the workspace; no other file and no network. */
export function runJailed(workspace: Workspace, command: string[], options: JailOptions = {}): Promise<Buffer> {
  const { grants = [], ...io } = options;
  const view = ["--bind", resolve(workspace.dir), "/work", "--chdir", "/work", ...grants, "--remount-ro", "/"];
  return run("bwrap", [...JAIL, ...view, "--", ...command], { ...io, signal: workspace.signal });
}
