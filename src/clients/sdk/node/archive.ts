/** Directories as tar archives. The daemon has checked every name and link in one that it sends. */
import { createReadStream, lstatSync, readdirSync, rmSync, type Stats, symlinkSync } from "node:fs";
import { join, posix } from "node:path";
import { setImmediate } from "node:timers/promises";
import type { ReadEntry } from "tar";
import { UnpackSync } from "tar/unpack";
import { WriteEntry, WriteEntrySync } from "tar/write-entry";
import type { Transferred } from "../../../schema/files.ts";
import { MIB } from "../../../schema/units.ts";

const BATCH_BYTES = MIB / 4;
const END_OF_ARCHIVE = Buffer.alloc(1024);

/** Matches the whole of a path that starts with `./`. As with tar, a wildcard matches slashes too. */
function wholePathPattern(typed: string): RegExp {
  const pattern = typed.replace(/\/+$/, "").replace(/^\*\*\//, "");
  const whole = /^\.?\//.test(pattern) ? pattern.replace(/^\.?/, ".") : `*/${pattern}`;
  const source = whole.replace(/\*+|\[(!?)([^\]]+)\]|[^\w/]/gu, (token, not?: string, set?: string) => {
    if (set) return `[${not && "^"}${set.replace(/[\\^[]/g, "\\$&")}]`;
    return token[0] === "*" ? ".*" : token === "?" ? "." : `\\u{${token.codePointAt(0)?.toString(16)}}`;
  });
  return new RegExp(`^${source}$`, "su");
}

/** The calls are synchronous, which is three times as fast for small files. Each directory comes before what it holds. */
function* walk(root: string, excluded: RegExp[]): Generator<[path: string, stat: Stats]> {
  const paths = ["."];
  for (const path of paths) {
    if (excluded.some((pattern) => pattern.test(path))) continue;
    const stat = lstatSync(join(root, path));
    if (stat.isDirectory()) for (const name of readdirSync(join(root, path))) paths.push(`${path}/${name}`);
    yield [path, stat];
  }
}

/** A file with several names is copied under each. `onSkipped` hears of what an archive cannot hold, such as sockets. */
export async function* pack(
  root: string,
  exclude: string[],
  onSkipped: (path: string) => void,
): AsyncGenerator<Buffer> {
  const options = { cwd: root, strict: true, maxReadSize: MIB };
  let [batch, bytes]: [Buffer[], number] = [[], 0];
  for (const [path, stat] of walk(root, exclude.map(wholePathPattern))) {
    if (!(stat.isFile() || stat.isDirectory() || stat.isSymbolicLink())) {
      onSkipped(posix.normalize(path));
      continue;
    }
    // A synchronous entry holds all of its file in memory.
    for await (const chunk of new (stat.size > MIB ? WriteEntry : WriteEntrySync)(path, options)) {
      batch.push(chunk);
      bytes += chunk.length;
      if (bytes < BATCH_BYTES) continue;
      // The caller's other work gets a turn.
      yield await setImmediate(Buffer.concat(batch));
      [batch, bytes] = [[], 0];
    }
  }
  yield Buffer.concat([...batch, END_OF_ARCHIVE]);
}

export async function unpack(file: string, root: string, signal: AbortSignal | undefined): Promise<Transferred> {
  const done: Transferred = { path: root, files: 0, bytes: 0, skipped: [] };
  function admit({ type, path, size, linkpath = "", extended }: ReadEntry): boolean {
    if (extended?.comment) done.skipped.push(...JSON.parse(extended.comment.replace("skipped ", "")));
    // The library refuses a link to another link, as `python` usually is.
    if (type === "SymbolicLink") {
      rmSync(join(root, path), { force: true });
      symlinkSync(linkpath, join(root, path));
    }
    done.files += Number(type === "File");
    done.bytes += size;
    return type !== "SymbolicLink" && path !== "./";
  }
  // Being synchronous, it throws from `write`, and holds no more than it is given.
  const options = { cwd: root, strict: true, unlink: true, preserveOwner: false };
  const unpacker = new UnpackSync({ ...options, filter: (_, entry) => admit(entry as ReadEntry) });
  unpacker.on("error", (error: Error) => {
    throw error;
  });
  for await (const chunk of createReadStream(file, { highWaterMark: MIB / 4, signal })) unpacker.write(chunk);
  unpacker.end();
  return done;
}
