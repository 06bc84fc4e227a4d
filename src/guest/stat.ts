import { type Batch, type CallOptions, Out, type Step } from "./batch.ts";
import { malformed } from "./linux.ts";

const STATX_BASIC_STATS = 0x7ff;
const STATX_BYTES = 256;
const TYPES: Record<number, FileStat["type"]> = { 8: "file", 4: "directory", 10: "symlink" };
/** The last moment that a four-digit year can show. */
const LATEST_MS = 253_402_300_799_000;

export interface FileStat {
  type: "file" | "directory" | "symlink" | "other";
  /** With the type's bits. */
  mode: number;
  uid: number;
  gid: number;
  size: number;
  accessedMs: number;
  modifiedMs: number;
}

export function statx(
  batch: Batch,
  directory: number | Step,
  path: string | Uint8Array | number,
  flags: number,
  options?: CallOptions,
): Step {
  return batch.call("statx", [directory, path, flags, STATX_BASIC_STATS, new Out(STATX_BYTES)], options);
}

export function parseStat({ output }: Step): FileStat {
  if (output.length !== STATX_BYTES) throw malformed("file status");
  const time = (at: number): number => {
    const ms = Number(output.readBigInt64LE(at)) * 1000 + Math.floor(output.readUInt32LE(at + 8) / 1e6);
    return Math.min(Math.max(ms, 0), LATEST_MS);
  };
  const mode = output.readUInt16LE(28);
  return {
    type: TYPES[mode >> 12] ?? "other",
    mode,
    uid: output.readUInt32LE(20),
    gid: output.readUInt32LE(24),
    size: Math.min(Number(output.readBigUInt64LE(40)), Number.MAX_SAFE_INTEGER),
    accessedMs: time(64),
    modifiedMs: time(112),
  };
}
