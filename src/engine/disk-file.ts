/** The form in which the engine takes a disk that was made outside it: one standalone qcow2 file. */
import { rename, rm } from "node:fs/promises";
import { resolve } from "node:path";
import { run } from "../host/programs.ts";

/** Writing out of order lets qemu-img compress on several cores. */
const COMPRESSION = ["-c", "-o", "compression_type=zstd", "-W"];

/** `raw` holds the disk byte for byte. `output` appears whole and synced, or not at all. */
export async function writeDiskFile(
  raw: string,
  output: string,
  { compressed = false, signal }: { compressed?: boolean; signal?: AbortSignal | undefined },
): Promise<void> {
  const partial = resolve(`${output}.partial`);
  const convert = ["convert", "-t", "writeback", "-f", "raw", "-O", "qcow2", ...(compressed ? COMPRESSION : [])];
  try {
    await run("qemu-img", [...convert, resolve(raw), partial], { signal });
    await rename(partial, output);
  } finally {
    await rm(partial, { force: true });
  }
}
