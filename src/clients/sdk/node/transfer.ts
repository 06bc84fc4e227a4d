/** Copying between this machine and a sandbox. */
import { createWriteStream, readdirSync, realpathSync, statSync } from "node:fs";
import { mkdir, realpath, rename, rm } from "node:fs/promises";
import { basename, dirname, join, posix } from "node:path";
import { pipeline } from "node:stream/promises";
import type { Transferred } from "../../../schema/files.ts";
import { ConflictError, invalid, TorporError } from "../errors.ts";
import type { FileOptions, Files, TransferOptions, UploadOptions } from "../files.ts";
import { read } from "./local-file.ts";

export { readBuildFiles } from "./build-files.ts";
export { read };

const NAMES_A_DIRECTORY = /^~$|(^|\/)\.{0,2}$/;

async function* counted(chunks: AsyncIterable<Uint8Array>, report: TransferOptions["onProgress"]) {
  let total = 0;
  for await (const chunk of chunks) {
    yield chunk;
    total += chunk.length;
    report?.(total);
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

/** Receives everything into a new file in `directory` before `use` sees any, so that a cut changes nothing. */
async function received<T>(
  chunks: AsyncIterable<Uint8Array>,
  { directory, mode }: { directory: string; mode: number },
  use: (draft: string) => Promise<T>,
): Promise<T> {
  const draft = join(directory, `.torpor-${crypto.randomUUID()}`);
  try {
    await pipeline(chunks, createWriteStream(draft, { flags: "wx", mode: mode & 0o777 }));
    return await use(draft);
  } finally {
    await rm(draft, { force: true });
  }
}

export async function archiveOf(
  directory: string,
  { exclude = [], onProgress }: UploadOptions,
  skipped = new Set<string>(),
): Promise<() => AsyncIterable<Uint8Array>> {
  const [{ pack }, root] = [await import("./archive.ts"), await realpath(directory)];
  return () => counted(pack(root, [exclude].flat(), skipped.add.bind(skipped)), onProgress);
}

export async function upload(
  files: Files,
  local: string,
  remote: string,
  { onProgress, exclude = [], ...options }: UploadOptions,
): Promise<Transferred> {
  const source = statSync(local);
  if (source.isDirectory()) {
    const skipped = new Set<string>();
    const open = await archiveOf(local, { exclude, onProgress }, skipped);
    const done = await files.writeArchive(remote, open, options);
    return { ...done, skipped: [...skipped, ...done.skipped] };
  }
  const into = remote.endsWith("/") || (await isRemoteDirectory(files, remote, options));
  const open = () => counted(read(local), onProgress);
  // A pipe cannot be read a second time.
  const [content, mode] = source.isFile() ? [open, source.mode & 0o777] : [open(), undefined];
  const { path, size } = await files.write(into ? `${remote}/${basename(local)}` : remote, content, {
    ...options,
    mode,
  });
  return { path, files: 1, bytes: size, skipped: [] };
}

export async function download(
  files: Files,
  remote: string,
  local: string,
  { onProgress, ...options }: TransferOptions,
): Promise<Transferred> {
  if (await isRemoteDirectory(files, remote, options)) {
    await mkdir(local, { recursive: true });
    // Otherwise a guest that was asked for one file could make it a directory, and replace any file under `local`.
    if (!NAMES_A_DIRECTORY.test(remote) && readdirSync(local).length > 0) {
      const advice = `To merge them, ask for "${remote}/".`;
      throw new ConflictError("conflict", `${remote} is a directory, and ${local} is not empty. ${advice}`);
    }
    const [{ unpack }, directory] = [await import("./archive.ts"), await realpath(local)];
    const archive = counted(files.readArchive(remote, options), onProgress);
    const done = await received(archive, { directory, mode: 0o600 }, (file) => unpack(file, directory, options.signal));
    return { ...done, path: local };
  }

  const isDirectory = local.endsWith("/") || statSync(local, { throwIfNoEntry: false })?.isDirectory();
  // The name comes from the caller's path, never from the guest.
  const path = isDirectory ? join(local, posix.basename(remote)) : targetOf(local);
  const entry = await files.stat(remote, options);
  const bytes = await write(
    files.readStream(remote, options),
    path,
    entry.type === "file" ? entry.mode : 0o644,
    onProgress,
  );
  return { path, files: 1, bytes, skipped: [] };
}

/** A link that the caller names, as /dev/stdout is, stands for its file. */
function targetOf(path: string): string {
  return statSync(path, { throwIfNoEntry: false })?.isFile() ? realpathSync(path) : path;
}

/** Writes a file whole or not at all, with `mode` unless it replaces one. Gives its size. */
async function write(
  source: AsyncIterable<Uint8Array>,
  path: string,
  mode: number,
  onProgress: TransferOptions["onProgress"],
): Promise<number> {
  let total = 0;
  const chunks = counted(source, (bytes) => {
    total = bytes;
    onProgress?.(bytes);
  });
  const old = statSync(path, { throwIfNoEntry: false });
  if (old?.isDirectory()) throw invalid(`Cannot write ${path}: it is a directory.`);
  // Such as /dev/null, which must not be replaced.
  if (old && !old.isFile()) await pipeline(chunks, createWriteStream(path));
  else {
    await mkdir(dirname(path), { recursive: true });
    await received(chunks, { directory: dirname(path), mode: old?.mode ?? mode }, (draft) => rename(draft, path));
  }
  return total;
}

export const save: typeof write = (source, path, ...rest) => write(source, targetOf(path), ...rest);
