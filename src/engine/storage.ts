/** The engine's files in the home, and the threads that read and write them. */
import { execFileSync } from "node:child_process";
import { createReadStream, createWriteStream } from "node:fs";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { LRUCache } from "lru-cache";
import { type Blob, Blobs, type FileFormat, SMALL_BYTES } from "../blobs/blobs.ts";
import { Catalog, type CatalogOptions } from "../blobs/catalog.ts";
import type { DiskSpace } from "../host/disk.ts";
import { packageRoot } from "../host/paths.ts";
import { MIB } from "../schema/units.ts";
import { packMemory, unpackMemory } from "./memory/packing.ts";
import { Pool } from "./memory/pool.ts";
import { blankLayer } from "./qemu/qemu-img.ts";
import { blobsOf, type MemoryFile, parseState, type SavedState, type States } from "./state.ts";

export const WORKER = join(packageRoot, "dist", "worker.js");

export interface StorageOptions extends Pick<CatalogOptions<SavedState>, "nodeId" | "store" | "log"> {
  home: string;
  disk: DiskSpace;
}

function isMemoryFile(blob: Blob): blob is MemoryFile {
  return "memoryBytes" in blob;
}

/** A memory file is mostly empty, so it is checked and sent block by block. Any other file is taken whole. */
export function fileFormat(quick: Pool, bulk: Pool): FileFormat {
  const poolFor = (size: number): Pool => (size > SMALL_BYTES ? bulk : quick);
  return {
    summarize: (path, size) => poolFor(size).run("summarize", path, true),
    matches: async (blob, path, holesToo) =>
      isMemoryFile(blob)
        ? bulk.run("verifyMemory", path, blob.memoryBytes, blob.crc, holesToo)
        : (await poolFor(blob.size).run("summarize", path, false)).crc === blob.crc,
    pack: (blob, path) =>
      isMemoryFile(blob) ? packMemory(path, blob.memoryBytes) : createReadStream(path, { highWaterMark: MIB }),
    unpack: (blob, path, packed) =>
      isMemoryFile(blob) ? unpackMemory(packed, path, blob.memoryBytes) : pipeline(packed, createWriteStream(path)),
  };
}

export class Storage {
  readonly home: string;
  readonly disk: DiskSpace;
  readonly blobs: Blobs;
  readonly states: States;
  /** For the little that a pause or resume usually moves, so that it never queues behind `bulk`. */
  readonly quick = new Pool(WORKER, 2);
  /** Starting a second thread would take as long as its half of a wake. */
  readonly bulk = new Pool(WORKER, 2);
  /** For work that nobody is waiting for. Its threads give way to all others. */
  readonly idle = new Pool(WORKER, 0, { givesWay: true });
  readonly hostPageBytes = Number(execFileSync("getconf", ["PAGESIZE"]));
  readonly #blanks = new LRUCache<number, Buffer>({
    max: 32,
    fetchMethod: async (sizeGiB) => {
      using pins = this.states.pin();
      return await blankLayer(this.home, this.blobs.path(pins.newBlob()), sizeGiB);
    },
    ignoreFetchAbort: true,
  });

  constructor(options: StorageOptions) {
    this.home = options.home;
    this.disk = options.disk;
    this.blobs = new Blobs(join(this.home, "blobs"), fileFormat(this.quick, this.bulk));
    this.states = new Catalog({ ...options, blobs: this.blobs, parse: parseState, blobsOf });
  }

  /** An empty qcow2 image. */
  blank(sizeGiB: number): Promise<Buffer> {
    return this.#blanks.forceFetch(sizeGiB);
  }

  async close(): Promise<void> {
    await this.states.collector.close();
    await Promise.all([this.quick.close(), this.bulk.close(), this.idle.close()]);
  }
}
