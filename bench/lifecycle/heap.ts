/** The least that a pause would take if it compressed what it saves. */
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { LZ4 } from "../../src/engine/memory/codecs.ts";
import { File, PAGE, pieces, writtenPages } from "../../src/engine/memory/pages.ts";
import { MIB } from "../../src/schema/units.ts";
import type { Row } from "./measure.ts";

const HOLD_OBJECTS = `
globalThis.held = Array.from({ length: 1e6 }, (_, i) => ({ id: i, path: "src/" + i + ".js", hash: Math.random().toString(36) }));
console.log("ready"); process.stdin.resume()`;
const PRIVATE_MAPPING = /^([\da-f]+)-([\da-f]+) rw-p 0+ 00:00/gm;

/** Reads a Node process's heap as a pause reads a guest's memory, and writes nothing. */
export async function heap(): Promise<Row[]> {
  const holder = spawn(process.execPath, ["-e", HOLD_OBJECTS]);
  await once(holder.stdout, "data");
  const pid = holder.pid ?? 0;
  using memory = new File(`/proc/${pid}/mem`);
  const chunk = Buffer.alloc(MIB);
  let [bytes, packedBytes, ms] = [0, 0, 0];
  for (const [, from, to] of readFileSync(`/proc/${pid}/maps`, "utf8").matchAll(PRIVATE_MAPPING)) {
    const [address, end] = [Number(`0x${from}`), Number(`0x${to}`)];
    for (const [page, count] of pieces(writtenPages({ pid, address, bytes: end - address }, PAGE), MIB / PAGE)) {
      const [pages, began] = [chunk.subarray(0, count * PAGE), performance.now()];
      memory.read(pages, address + page * PAGE);
      packedBytes += LZ4.pack(pages).length;
      ms += performance.now() - began;
      bytes += pages.length;
    }
  }
  holder.kill();
  const [name, scale] = ["512 MiB of a heap, with LZ4", (512 * MIB) / bytes];
  return [
    { name: `${name}: read and compressed on every core`, unit: "ms", torpor: (ms * scale) / availableParallelism() },
    { name: `${name}: compressed size`, unit: "MiB", torpor: (packedBytes * scale) / MIB },
  ];
}
