/** Work on qcow2 files. A broken-into QEMU may have written them, so qemu-img is jailed like QEMU itself. */
import { chmod, open, readFile, rm, writeFile } from "node:fs/promises";
import type { Stretch } from "../../guest/unneeded.ts";
import { type RunOptions, run } from "../../host/programs.ts";
import { bubblewrap, type Jail, jailArguments } from "./jail.ts";

/**
 * The least that a new layer grows by. A small write costs a cluster and a table of them, so this is a quarter of QEMU's
 * default. It must not grow: a merge copies whole clusters, and would put zeros in the gaps between smaller ones.
 */
export const CLUSTER_BYTES = 16 * 1024;
/** How much of a disk one table of clusters covers. */
const TABLE_SPAN_BYTES = (CLUSTER_BYTES / 8) * CLUSTER_BYTES;
/** What a blank layer has before the index of its tables. */
export const BLANK_CLUSTERS = 3;

async function qemuImg(
  jail: Omit<Jail, "program">,
  content: Uint8Array,
  args: string[],
  options: RunOptions = {},
): Promise<Buffer> {
  for (const path of Object.values(jail.writable)) {
    await writeFile(path, content, { flag: "wx" });
    await chmod(path, 0o666);
  }
  return run(bubblewrap(), [...jailArguments({ ...jail, program: "qemu-img" }), ...args], options);
}

export async function blankLayer(home: string, scratch: string, sizeGiB: number): Promise<Buffer> {
  try {
    const args = ["create", "-q", "-f", "qcow2", "-o", `cluster_size=${CLUSTER_BYTES}`, "/out", `${sizeGiB}G`];
    await qemuImg({ home, readOnly: {}, writable: { "/out": scratch } }, Buffer.alloc(0), args);
    return await readFile(scratch);
  } finally {
    await rm(scratch, { force: true });
  }
}

export interface Merge {
  home: string;
  /** Lowest first. */
  layers: readonly string[];
  blank: Buffer;
  output: string;
  scratch: string;
  signal?: AbortSignal | undefined;
}

function inJail(layers: readonly string[]): Record<string, string> {
  return Object.fromEntries(layers.map((layer, i) => [`/in/${i}`, layer]));
}

/** Names these files, lowest first, as one image. The backing files that their headers name are never followed. */
function stackOf(filenames: readonly string[]): string {
  const over = (backing: object | null, filename: string): object => ({
    driver: "qcow2",
    file: { driver: "file", filename, locking: "off" },
    backing,
  });
  return `json:${JSON.stringify(filenames.reduce(over, null))}`;
}

/** Calls `found` in order for each stretch of a disk in which these layers have data, or zeros that hide what is below. */
async function mapLayers(
  home: string,
  layers: readonly string[],
  found: (stretch: Stretch, hasData: boolean) => void,
): Promise<void> {
  const readOnly = inJail(layers);
  const onOutput = (line: string): void => {
    const [, start, length, data] = /"start": (\d+), "length": (\d+),.*"present": true.*"data": (\w+)/.exec(line) ?? [];
    if (start) found({ from: Number(start), to: Number(start) + Number(length) }, data === "true");
  };
  const args = ["map", "--output=json", stackOf(Object.keys(readOnly))];
  await qemuImg({ home, readOnly, writable: {} }, Buffer.alloc(0), args, { onOutput });
}

/** Adds a stretch after the others, widened to whole tables of clusters. */
function addWidened(stretches: Stretch[], { from, to }: Stretch): void {
  const wide = {
    from: Math.floor(from / TABLE_SPAN_BYTES) * TABLE_SPAN_BYTES,
    to: Math.ceil(to / TABLE_SPAN_BYTES) * TABLE_SPAN_BYTES,
  };
  const last = stretches.at(-1);
  if (last && wide.from <= last.to) last.to = wide.to;
  else stretches.push(wide);
}

/** About what these layers would take as one: without what was overwritten or discarded. */
export async function liveBytes(home: string, layers: readonly string[]): Promise<number> {
  const tables: Stretch[] = [];
  let bytes = BLANK_CLUSTERS * CLUSTER_BYTES;
  await mapLayers(home, layers, (stretch, hasData) => {
    addWidened(tables, stretch);
    if (hasData) bytes += stretch.to - stretch.from;
  });
  return tables.reduce((sum, { from, to }) => sum + ((to - from) / TABLE_SPAN_BYTES) * CLUSTER_BYTES, bytes);
}

/** The stretches of a disk in which these layers have data, in order, and widened to whole tables of clusters. */
export async function writtenStretches(home: string, layers: readonly string[], diskBytes: number): Promise<Stretch[]> {
  const stretches: Stretch[] = [];
  await mapLayers(home, layers, (stretch, hasData) => {
    if (hasData && stretch.to <= diskBytes) addWidened(stretches, stretch);
  });
  return stretches;
}

/**
 * Writes one layer that stands for several. `convert` would lose the difference between "zeros" and "not written
 * here", so the layers are committed into a blank one below them. `commit` wants a writable top, hence the scratch.
 */
export async function mergeLayers({ home, layers, blank, output, scratch, signal }: Merge): Promise<void> {
  const readOnly = inJail(layers);
  const args = ["commit", "-q", "-d", "-b", "/out", stackOf(["/out", ...Object.keys(readOnly), "/top"])];
  await qemuImg({ home, readOnly, writable: { "/out": output, "/top": scratch } }, blank, args, { signal });
}

/** The size of the disk that a qcow2 file stands for. */
export async function virtualBytes(path: string): Promise<number> {
  await using file = await open(path);
  const { buffer } = await file.read(Buffer.alloc(8), 0, 8, 24);
  return Number(buffer.readBigUInt64BE());
}
