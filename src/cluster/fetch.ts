/** Brings saved files to this node: from S3, or from a node that has them. */
import type { IncomingMessage, ServerResponse } from "node:http";
import { pipeline } from "node:stream/promises";
import type { Core } from "../sandboxes/core.ts";
import { copiesOf, pack, unpack } from "../states/copies.ts";
import type { Blob } from "../states/manifest.ts";
import type { Bucket } from "./bucket.ts";
import type { Link } from "./link.ts";

export const BLOB_PATH = /^\/link\/blobs\/(blb[a-z0-9]{16})\/(\d+)$/;

/** Each place that may have the file, as a way to open it there. */
async function* sources(core: Core, bucket: Bucket | undefined, link: Link | undefined, blob: Blob) {
  const { db } = core.store;
  if (bucket) for (const key of await copiesOf(db, blob.id)) yield () => bucket.get(key);
  if (!link) return;
  for (const peer of await db
    .selectFrom("nodes")
    .selectAll()
    .where("status", "!=", "LOST")
    .where("id", "!=", core.node.id)
    .execute()) {
    yield async () => {
      const url = `/link/blobs/${blob.id}/${blob.memoryBytes ?? 0}`;
      const answer = await link.exchange(peer, link.request(peer, { method: "GET", url, headers: {} }, 0).end());
      return answer.statusCode === 200 ? answer : void answer.resume();
    };
  }
}

export function fetchFromAfar(core: Core, bucket: Bucket | undefined, link: Link | undefined): void {
  core.states.blobs.fetch = async function* (blob, path) {
    for await (const openThere of sources(core, bucket, link, blob)) {
      try {
        const packed = await openThere();
        if (!packed) continue;
        await unpack(packed, blob, path);
      } catch (err) {
        core.log.warn({ err, blob: blob.id }, "could not fetch a saved file");
        continue;
      }
      yield;
    }
  };
}

/** Answers a peer's request for a file. Returns false if the request is for something else. */
export function serveBlob({ states }: Core, request: IncomingMessage, response: ServerResponse): boolean {
  const [, id, memoryBytes] = BLOB_PATH.exec(request.url ?? "") ?? [];
  if (!id) return false;
  if (states.blobs.has(id)) pipeline(pack(states.blobs.path(id), Number(memoryBytes)), response).catch(() => {});
  else response.writeHead(404).end();
  return true;
}
