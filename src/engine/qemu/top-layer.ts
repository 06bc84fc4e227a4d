/**
 * The qcow2 layer that takes a VM's writes. QEMU flushes the host's disk three times for each table of clusters that it
 * adds to one, and a guest mostly writes where it wrote before. So a new layer starts with the last one's tables, empty.
 */
import { fstatSync, readSync } from "node:fs";
import { File } from "../memory/pages.ts";
import { BLANK_CLUSTERS, CLUSTER_BYTES } from "./qemu-img.ts";

/** A table that goes unused still takes a cluster. A layer with more than these was not one of small, repeated writes. */
const MOST_TABLES = 8;
/** Where the header has these. The index is what qcow2 calls the L1 table, and lists where each table is. */
const HEADER = { clusterBits: 20, indexLength: 36, indexAt: 40, refcountTableAt: 48, bytes: 56 };
const ENTRY = { bytes: 8, notShared: 1n << 63n };
const REFCOUNT_BYTES = 2;
/** Enough for a disk of 4 TiB. */
const MAX_INDEX_LENGTH = 2 ** 17;
const LARGEST_CLUSTER_BYTES = 64 * 1024;

interface Table {
  /** Its place in the index. */
  place: number;
  isEmpty: boolean;
}

/** Of an offset's eight bytes, the first two hold only flags in a file of any real size. */
function offsetIn(bytes: Buffer, at: number): number {
  return bytes.readUIntBE(at + 2, 6);
}

/** What a layer has before its first table. */
function blankClusters(indexLength: number, clusterBytes: number): number {
  return BLANK_CLUSTERS + Math.ceil((indexLength * ENTRY.bytes) / clusterBytes);
}

/** Undefined for a layer with too many tables, or that makes no sense. A broken-into QEMU may have written it. */
function readLayer(path: string): { clusterBytes: number; tables: Table[]; hasMore: boolean } | undefined {
  using file = new File(path);
  const { size } = fstatSync(file.fd);
  const read = (at: number, length: number): Buffer => {
    const bytes = Buffer.alloc(length);
    if (at < size) readSync(file.fd, bytes, 0, length, at);
    return bytes;
  };
  const header = read(0, HEADER.bytes);
  const clusterBytes = 2 ** header.readUInt32BE(HEADER.clusterBits);
  const indexLength = header.readUInt32BE(HEADER.indexLength);
  if (clusterBytes > LARGEST_CLUSTER_BYTES || indexLength > MAX_INDEX_LENGTH) return undefined;
  const index = read(offsetIn(header, HEADER.indexAt), indexLength * ENTRY.bytes);
  const [tables, empty]: [Table[], Buffer] = [[], Buffer.alloc(clusterBytes)];
  for (let place = 0; place < indexLength; place++) {
    const at = offsetIn(index, place * ENTRY.bytes);
    if (at && tables.push({ place, isEmpty: read(at, clusterBytes).equals(empty) }) > MOST_TABLES) return undefined;
  }
  const hasMore = size > (blankClusters(indexLength, clusterBytes) + tables.length) * clusterBytes;
  return { clusterBytes, tables, hasMore };
}

/** Data shows in the file's size even before QEMU has flushed its table. Zeros and discards show only in the tables. */
export function isBlank(path: string): boolean {
  const layer = readLayer(path);
  return layer !== undefined && !layer.hasMore && layer.tables.every(({ isEmpty }) => isEmpty);
}

/** A blank layer, with an empty table wherever the layer at `lastPath` has one in use. */
export function withTablesOf(blank: Buffer, lastPath: string): Buffer {
  const [last, indexLength] = [readLayer(lastPath), blank.readUInt32BE(HEADER.indexLength)];
  if (last?.clusterBytes !== CLUSTER_BYTES) return blank;
  const wanted = last.tables.filter(({ place, isEmpty }) => !isEmpty && place < indexLength);
  const first = blankClusters(indexLength, CLUSTER_BYTES);
  const layer = Buffer.concat([blank], (first + wanted.length) * CLUSTER_BYTES);
  const index = offsetIn(blank, HEADER.indexAt);
  const refcounts = offsetIn(blank, offsetIn(blank, HEADER.refcountTableAt));
  for (const [i, { place }] of wanted.entries()) {
    layer.writeBigUInt64BE(BigInt((first + i) * CLUSTER_BYTES) | ENTRY.notShared, index + place * ENTRY.bytes);
    layer.writeUInt16BE(1, refcounts + (first + i) * REFCOUNT_BYTES);
  }
  return layer;
}
