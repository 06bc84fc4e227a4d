/** Reading a file that the user names on this machine. It may be a pipe. */
import { isUtf8 } from "node:buffer";
import { createReadStream, readFileSync, statSync } from "node:fs";
import { MIB } from "../../../schema/units.ts";
import { invalid } from "../errors.ts";

/** Node's own error for a directory does not give the path. */
function refuseDirectory(path: string): void {
  if (statSync(path, { throwIfNoEntry: false })?.isDirectory()) throw invalid(`${path} is a directory, not a file.`);
}

export function read(path: string): AsyncIterable<Uint8Array> {
  refuseDirectory(path);
  return createReadStream(path, { highWaterMark: MIB });
}

export function readText(path: string): string {
  refuseDirectory(path);
  const bytes = readFileSync(path);
  if (!isUtf8(bytes) || bytes.includes(0)) throw invalid(`${path} is not UTF-8 text. Save it as UTF-8.`);
  return new TextDecoder().decode(bytes);
}
