/** The blocking work on saved state, which pool.ts runs off the event loop. */
import { fstatSync } from "node:fs";
import { crc32 } from "node:zlib";
import { applyDelta, type DeltaPages, readDeltaTail, writeDeltaPages } from "./delta-file.ts";
import { readTable, verifyMemory, writeMemory } from "./memory-file.ts";
import { File, type MappedMemory, PAGE, pageCount, type Runs, writtenPages } from "./pages.ts";

/** Below this, comparing pages with the base costs more than saving them. */
const COMPARE_FROM_BYTES = 6 * 2 ** 20;
const chunk = Buffer.allocUnsafeSlow(2 ** 20);

function checksum(path: string): number {
  using file = new File(path);
  let crc = 0;
  for (let at = 0, size = fstatSync(file.fd).size; at < size; at += chunk.length) {
    const bytes = chunk.subarray(0, Math.min(chunk.length, size - at));
    file.read(bytes, at);
    crc = crc32(bytes, crc);
  }
  return crc;
}

interface Capture {
  memory: MappedMemory;
  hostPageBytes: number;
  base: string;
  output: string;
  maxBytes: number;
}

/** Writes a stopped VM's changed pages, unless they are more than `maxBytes`, in which case it only lists them. */
function capture({ memory, hostPageBytes, base, output, maxBytes }: Capture): DeltaPages | { tooMany: Runs } {
  const written = writtenPages(memory, hostPageBytes);
  const bytes = pageCount(written) * PAGE;
  if (bytes > maxBytes) return { tooMany: written };
  return writeDeltaPages(memory, written, output, bytes >= COMPARE_FROM_BYTES ? base : undefined);
}

const tasks = {
  applyDelta,
  capture,
  checksum,
  readDeltaTail,
  verifyMemory,
  writeMemory,
  checksumTable: (path: string, memoryBytes: number): number => crc32(readTable(path, memoryBytes)),
};

export type Tasks = typeof tasks;

export default function perform({ task, args }: { task: keyof Tasks; args: unknown[] }): unknown {
  return Reflect.apply(tasks[task], undefined, args);
}
