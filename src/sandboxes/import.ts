/** Making images: from a registry, an uploaded archive or a snapshot. */

import { createWriteStream } from "node:fs";
import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import pLimit from "p-limit";
import { type Actor, named, nameKey, notFound, requireFreeName } from "../accounts/actor.ts";
import { messageOf, TorporError } from "../errors.ts";
import { newId } from "../ids.ts";
import {
  convertImage,
  IMAGE_LIMITS,
  type ImageConfig,
  type ImageSource,
  parseReference,
  removeWorkDir,
} from "../images/convert/index.ts";
import type { CreateImage } from "../schema/saved.ts";
import { fold } from "../states/compact.ts";
import { verifyState } from "../states/load.ts";
import {
  asShared,
  type Blob,
  blobsOf,
  filesOnly,
  isLoadable,
  type Manifest,
  ownBytes,
  totalBytes,
} from "../states/manifest.ts";
import { importLayer } from "../states/save.ts";
import type { Db, Tx } from "../store/store.ts";
import type { ImageRow } from "../store/tables.ts";
import { GIB } from "../units.ts";
import { virtualBytes } from "../vm/qemu-img.ts";
import type { Core } from "./core.ts";
import { BASE, removeImage } from "./images.ts";
import { admitBytes, diskShortage } from "./limits.ts";
import { findSaved } from "./saved.ts";

const MAX_IMPORTS_PER_ACCOUNT = 8;
const converting = pLimit(2);

export interface Import {
  image: ImageRow;
  /** The finished record. A failure is also left in the record. */
  done: Promise<ImageRow>;
}

function newImage(core: Core, accountId: string | null, name: string, source: string): ImageRow {
  const fresh = { status: "IMPORTING", progress: "Waiting", errorMessage: null, heritage: null, sizeBytes: 0 } as const;
  return {
    id: newId("img"),
    ...named(name),
    accountId,
    nodeId: core.node.id,
    source,
    createdAt: core.clock.now(),
    ...fresh,
  };
}

/** A failed import gives up its name to the next one. */
async function claimName(tx: Tx, image: ImageRow): Promise<void> {
  if (nameKey(image.name) === BASE)
    throw new TorporError("already_exists", `The name "${BASE}" belongs to the default image.`);
  const own = { accountId: image.accountId };
  await tx
    .deleteFrom("images")
    .where((row) => row.and({ ...own, nameKey: image.nameKey, status: "FAILED" }))
    .execute();
  const others = tx.selectFrom("images").where("accountId", "=", image.accountId);
  await requireFreeName("image", image.name, others);
  if ((await others.select("id").where("status", "=", "IMPORTING").execute()).length >= MAX_IMPORTS_PER_ACCOUNT) {
    throw new TorporError("limit_exceeded", `An account may import ${MAX_IMPORTS_PER_ACCOUNT} images at once.`);
  }
  await tx.insertInto("images").values(image).execute();
}

/** Returns false if the image has been deleted. */
async function amend(tx: Tx, id: string, patch: Partial<ImageRow>): Promise<boolean> {
  return (await tx.updateTable("images").set(patch).where("id", "=", id).executeTakeFirst()).numUpdatedRows > 0n;
}

async function imageState({ states }: Core, layer: Blob, config: ImageConfig): Promise<Manifest> {
  const sizeGiB = Math.ceil((await virtualBytes(states.blobs.path(layer))) / GIB);
  return asShared(filesOnly([{ sizeGiB, layers: [layer] }], config));
}

async function convert(core: Core, image: ImageRow, directory: string, source: ImageSource): Promise<ImageRow> {
  const cancelled = new AbortController();
  const progress = (line: string): void => {
    core.store
      .write((tx) => amend(tx, image.id, { progress: line }), { durable: false })
      .then(
        (exists) => exists || cancelled.abort(notFound("image", image.name)),
        () => {},
      );
    const shortage = diskShortage(core, 0);
    if (shortage) cancelled.abort(shortage);
  };
  const output = join(directory, "disk.qcow2");
  const signal = AbortSignal.any([cancelled.signal, core.stopping]);
  const config = await convertImage({ source, workDir: directory, output, progress, signal });
  using lease = core.states.lease();
  const state = await imageState(core, await importLayer(core.states, lease, output, "take"), config);
  const ready = { status: "READY", progress: null, sizeBytes: totalBytes(blobsOf(state)) } as const;
  await core.store.write(async (tx) => {
    await admitBytes(core, tx, image.accountId ?? "", ready.sizeBytes);
    if (!(await amend(tx, image.id, ready))) throw notFound("image", image.name);
    await core.states.put(tx, { holder: image.id, accountId: image.accountId }, state);
  });
  return { ...image, ...ready };
}

/** Resolves once the input is in hand, and converts it in the background. */
async function begin(core: Core, image: ImageRow, fetch: (directory: string) => Promise<ImageSource>): Promise<Import> {
  await core.store.write(async (tx) => {
    await admitBytes(core, tx, image.accountId ?? "");
    await claimName(tx, image);
  });
  const directory = join(core.settings.home, "tmp", image.id);
  const fetched = mkdir(directory).then(() => fetch(directory));
  const done = core.queues.run(image.id, async () => {
    try {
      const source = await fetched;
      return await converting(() => convert(core, image, directory, source));
    } catch (error) {
      await core.store.write((tx) =>
        amend(tx, image.id, { status: "FAILED", progress: null, errorMessage: messageOf(error) }),
      );
      throw error;
    } finally {
      await removeWorkDir(directory);
    }
  });
  done.catch(() => {});
  await fetched.catch(() => done);
  return { image, done };
}

export function importArchive(
  core: Core,
  actor: Actor,
  name: string,
  archive: AsyncIterable<Uint8Array>,
): Promise<Import> {
  async function* withinLimits(): AsyncGenerator<Uint8Array> {
    let bytes = 0;
    for await (const chunk of archive) {
      bytes += chunk.length;
      if (bytes > IMAGE_LIMITS.bytes)
        throw new TorporError("too_large", `An archive may have ${IMAGE_LIMITS.bytes} bytes.`);
      const shortage = bytes % 2 ** 24 < chunk.length && diskShortage(core, 0);
      if (shortage) throw shortage;
      yield chunk;
    }
  }
  return begin(core, newImage(core, actor.accountId, name, "archive"), async (directory) => {
    const path = join(directory, "archive");
    await pipeline(withinLimits(), createWriteStream(path), { signal: core.stopping });
    return { kind: "archive", path };
  });
}

async function fromSnapshot(core: Core, actor: Actor, name: string, reference: string): Promise<Import> {
  const snapshot = await findSaved(core.store.db, actor, "snapshot", reference);
  using lease = core.states.lease();
  const saved = await lease.read(snapshot.id);
  if (!saved) throw notFound("snapshot", reference);
  // Every sandbox of the image then shares all of its memory.
  const state = isLoadable(saved) ? await fold(core.states, lease, saved) : saved;
  const image: ImageRow = {
    ...newImage(core, actor.accountId, name, snapshot.id),
    ...{ status: "READY", progress: null, heritage: snapshot.heritage, sizeBytes: ownBytes(state) },
  };
  await core.store.write(async (tx) => {
    await admitBytes(core, tx, actor.accountId, image.sizeBytes);
    await claimName(tx, image);
    await core.states.put(tx, { holder: image.id, accountId: image.accountId }, asShared(state));
  });
  return { image, done: Promise.resolve(image) };
}

export async function createImage(core: Core, actor: Actor, request: CreateImage): Promise<Import> {
  const { name, snapshotId, reference = "", credentials, insecure } = request;
  if (snapshotId) return fromSnapshot(core, actor, name, snapshotId);
  // The pull runs on the daemon's network. A certificate keeps it from the plain HTTP services there.
  if ((parseReference(reference).loopback || insecure) && !actor.admin) {
    throw new TorporError(
      "forbidden",
      "Only the admin may pull from the daemon's own machine, or with `insecure`. Upload an archive instead.",
    );
  }
  const source = { kind: "registry", reference, credentials, insecure } as const;
  return begin(core, newImage(core, actor.accountId, name, reference), async () => source);
}

/** Makes `base` the image that set-up built. Sandboxes of an older one keep it. */
export async function installBase(core: Core, base: { id: string; disk: string; config: ImageConfig }): Promise<void> {
  using lease = core.states.lease();
  const readBase = (db: Db) => db.selectFrom("images").selectAll().where("accountId", "is", null).executeTakeFirst();
  const current = await readBase(core.store.db);
  const stored = current?.source === base.id ? await lease.read(current.id) : undefined;
  if (
    stored &&
    (await verifyState(core.states, stored).then(
      () => true,
      () => false,
    ))
  )
    return;
  const state = await imageState(core, await importLayer(core.states, lease, base.disk, "copy"), base.config);
  const ready = { status: "READY", progress: null, sizeBytes: totalBytes(blobsOf(state)) } as const;
  const image = { ...newImage(core, null, BASE, base.id), ...ready };
  await core.store.write(async (tx) => {
    // Another node that is starting got there first.
    if ((await readBase(tx))?.id !== current?.id) return;
    if (current) await removeImage(core, tx, current.id);
    await tx.insertInto("images").values(image).execute();
    await core.states.put(tx, { holder: image.id, accountId: null }, state);
  });
}

/** For a node whose imports can no longer finish. */
export async function failImports(tx: Tx, nodeId: string, errorMessage: string): Promise<void> {
  const failed = { status: "FAILED", progress: null, errorMessage } as const;
  await tx.updateTable("images").set(failed).where("status", "=", "IMPORTING").where("nodeId", "=", nodeId).execute();
}
