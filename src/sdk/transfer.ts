/** Copying between this machine and a sandbox. A directory travels as one tar stream, which is far quicker than its files one by one. */
import { createReadStream, createWriteStream, readdirSync, statSync } from "node:fs";
import { mkdir, realpath, rename, rm } from "node:fs/promises";
import { basename, dirname, join, posix } from "node:path";
import { pipeline } from "node:stream/promises";
import type { Commands, StreamOptions } from "./commands.ts";
import { invalid, TorporError } from "./errors.ts";
import type { FileOptions, Files } from "./files.ts";
import { draftBeside, Unpacker } from "./unpack.ts";

const READ_BYTES = 2 ** 20;

export interface TransferOptions extends FileOptions {
  /** Called with the bytes of content so far. */
  onProgress?: ((bytes: number) => void) | undefined;
}

export interface Transferred {
  /** The file or directory that was written. */
  path: string;
  files: number;
  bytes: number;
  /** Devices, pipes and, in a download, symlinks that lead out of the directory. */
  skipped: string[];
}

interface Inside {
  files: Files;
  commands: Commands;
}

class Tally implements Transferred {
  path: string;
  files = 0;
  bytes = 0;
  skipped: string[] = [];
  readonly #onProgress: TransferOptions["onProgress"];

  constructor(path: string, onProgress: TransferOptions["onProgress"]) {
    this.path = path;
    this.#onProgress = onProgress;
  }

  add(bytes: number): void {
    this.bytes += bytes;
    this.#onProgress?.(this.bytes);
  }

  async *oneFile(chunks: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
    [this.files, this.bytes] = [1, 0];
    for await (const chunk of chunks) {
      yield chunk;
      this.add(chunk.length);
    }
  }
}

/** Follows a symlink, as `cp` does for the paths that it is given. */
function isRemoteDirectory(files: Files, path: string, options: FileOptions): Promise<boolean> {
  return files.stat(`${path}/.`, options).then(
    ({ type }) => type === "directory",
    (error: unknown) => {
      if (error instanceof TorporError && ["not_found", "invalid_request"].includes(error.code)) return false;
      throw error;
    },
  );
}

async function* runTar(commands: Commands, args: string[], options: StreamOptions): AsyncGenerator<Buffer> {
  let said = "";
  for await (const event of commands.stream(["tar", ...args], options)) {
    if (event.type === "stdout") yield event.data;
    else if (event.type === "stderr") said = `${said}${event.data}`.slice(0, 2000);
    else if (event.type === "gap") throw new TorporError("unavailable", "Part of the directory was lost on the way.");
    else if (event.type === "exit" && event.exitCode !== 0) {
      throw new TorporError("command_failed", `Could not copy all of ${options.cwd}: ${said.trim()}`);
    }
  }
}

async function uploadDirectory({ files, commands }: Inside, local: string, tally: Tally, options: FileOptions) {
  // Not the directory itself, whose owner and mode are to stay as they are.
  const names = readdirSync(local).map((name) => `./${name}`);
  await files.mkdir(tally.path, options);
  if (names.length === 0) return;
  const { Pack } = await import("tar/pack");
  const pack = new Pack({
    cwd: local,
    portable: true,
    strict: true,
    filter: (path, stat) => {
      if (!("isFile" in stat) || stat.isDirectory() || stat.isSymbolicLink()) return true;
      if (!stat.isFile()) return !tally.skipped.push(posix.normalize(path));
      tally.files++;
      tally.add(stat.size);
      return true;
    },
  });
  for (const name of names) pack.add(name);
  for await (const _ of runTar(commands, ["-xof", "-"], { ...options, cwd: tally.path, stdin: pack.end() }));
}

export async function upload(
  sandbox: Inside,
  local: string,
  remote: string,
  { onProgress, ...options }: TransferOptions,
) {
  const source = statSync(local);
  const tally = new Tally(remote, onProgress);
  if (source.isDirectory()) await uploadDirectory(sandbox, local, tally, options);
  else {
    const into = remote.endsWith("/") || (await isRemoteDirectory(sandbox.files, remote, options));
    const open = () => tally.oneFile(createReadStream(local, { highWaterMark: READ_BYTES }));
    const path = into ? `${remote}/${basename(local)}` : remote;
    // A pipe cannot be read a second time.
    const [content, mode] = source.isFile() ? [open, source.mode & 0o777] : [open(), undefined];
    tally.path = (await sandbox.files.write(path, content, { ...options, mode })).path;
  }
  return { ...tally };
}

async function downloadFile(files: Files, remote: string, tally: Tally, options: FileOptions): Promise<void> {
  const { type, mode } = await files.stat(remote, options);
  const chunks = tally.oneFile(files.readStream(remote, options));
  const old = statSync(tally.path, { throwIfNoEntry: false });
  if (old?.isDirectory()) throw invalid(`Cannot write ${tally.path}: it is a directory.`);
  // Such as /dev/null, which must not be replaced.
  if (old && !old.isFile()) return pipeline(chunks, createWriteStream(tally.path));
  await mkdir(dirname(tally.path), { recursive: true });
  const draft = draftBeside(tally.path);
  try {
    await pipeline(
      chunks,
      createWriteStream(draft, { flags: "wx", mode: (old?.mode ?? (type === "file" ? mode : 0o644)) & 0o777 }),
    );
    await rename(draft, tally.path);
  } finally {
    await rm(draft, { force: true });
  }
}

export async function download(
  sandbox: Inside,
  remote: string,
  local: string,
  { onProgress, ...options }: TransferOptions,
) {
  const tally = new Tally(local, onProgress);
  if (await isRemoteDirectory(sandbox.files, remote, options)) {
    await mkdir(local, { recursive: true });
    await new Unpacker(await realpath(local), tally).unpack(
      runTar(sandbox.commands, ["-cf", "-", "."], { ...options, cwd: remote }),
    );
  } else {
    // The name comes from the caller's path, never from the guest.
    if (local.endsWith("/") || statSync(local, { throwIfNoEntry: false })?.isDirectory())
      tally.path = join(local, posix.basename(remote));
    await downloadFile(sandbox.files, remote, tally, options);
  }
  return { ...tally };
}
