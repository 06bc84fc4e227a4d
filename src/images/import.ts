/** Importing images, from a registry or an uploaded archive. */

import { createWriteStream } from "node:fs";
import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { type Actor, notFound } from "../accounts/actor.ts";
import { Allowance } from "../accounts/allowance.ts";
import { admitBytes } from "../accounts/limits.ts";
import { unlessAborted } from "../async/deadline.ts";
import type { Queues } from "../async/queues.ts";
import { asShared, ownBytes } from "../engine/state.ts";
import { addressRule } from "../network/addresses.ts";
import { messageOf, TorporError } from "../schema/errors.ts";
import type { CreateImage } from "../schema/saved.ts";
import type { Settings } from "../settings/settings.ts";
import type { Tx } from "../store/store.ts";
import type { ImageRow } from "../store/tables.ts";
import {
  type ConvertOptions,
  convertImage,
  IMAGE_LIMITS,
  type ImageSource,
  isOnThisMachine,
  parseReference,
  removeWorkDir,
} from "./convert/index.ts";
import { imageFromSaved, tagImage } from "./from-saved.ts";
import { addImage, commandsOf, type ImageParts, newImage } from "./images.ts";

const MAX_IMPORTS_PER_ACCOUNT = 8;
const WATCH_MS = 1000;
const TOO_MANY = `An account may import ${MAX_IMPORTS_PER_ACCOUNT} images at once.`;
const lookups = new Allowance(MAX_IMPORTS_PER_ACCOUNT, TOO_MANY);

export interface ImportParts extends ImageParts {
  settings: Pick<Settings, "egressAllowPrivate">;
  /** A folder in the home for files that are being made. */
  scratch: string;
  /** The imports that are under way, for the daemon to wait for when it stops. */
  imports: Queues;
  stopping: AbortSignal;
}

export interface Import {
  image: ImageRow;
  /** The finished record. A failure is also left in the record. */
  done: Promise<ImageRow>;
}

/** Returns false if the image has been deleted. */
async function amend(tx: Tx, id: string, patch: Partial<ImageRow>): Promise<boolean> {
  return (await tx.updateTable("images").set(patch).where("id", "=", id).executeTakeFirst()).numUpdatedRows > 0n;
}

/** Aborts once the image has been deleted, on whatever node, or the disk is running short. */
function watchImport(parts: ImportParts, { id, name }: ImageRow): Disposable & { signal: AbortSignal } {
  const stop = new AbortController();
  const look = async (): Promise<void> => {
    const exists = await parts.store.db.selectFrom("images").select("id").where("id", "=", id).executeTakeFirst();
    const reason = exists ? parts.disk.shortage() : notFound("image", name);
    if (reason) stop.abort(reason);
  };
  const timer = setInterval(() => look().catch(() => {}), WATCH_MS);
  return { signal: AbortSignal.any([stop.signal, parts.stopping]), [Symbol.dispose]: () => clearInterval(timer) };
}

async function convert(
  parts: ImportParts,
  image: ImageRow,
  options: Pick<ConvertOptions, "source" | "workDir" | "signal">,
): Promise<ImageRow> {
  const progress = (line: string): void =>
    void parts.store.write((tx) => amend(tx, image.id, { progress: line }), { durable: false }).catch(() => {});
  const output = join(options.workDir, "disk");
  const config = await convertImage({ ...options, output, progress });
  using pins = parts.engine.states.pin();
  const files = await parts.engine.importDisk(pins, output, "take", config);
  const ready = { status: "READY", progress: null, sizeBytes: ownBytes(files), commands: commandsOf(config) } as const;
  await parts.store.write(async (tx) => {
    await admitBytes(tx, image.accountId ?? "", ready.sizeBytes);
    if (!(await amend(tx, image.id, ready))) throw notFound("image", image.name);
    await parts.engine.states.put(
      tx,
      { holder: image.id, accountId: image.accountId },
      asShared(files, { counted: true }),
    );
  });
  return { ...image, ...ready };
}

async function admitImport(tx: Tx, image: ImageRow): Promise<void> {
  await admitBytes(tx, image.accountId ?? "");
  await addImage(tx, image);
  const importing = tx
    .selectFrom("images")
    .select("id")
    .where("accountId", "=", image.accountId)
    .where("status", "=", "IMPORTING");
  if ((await importing.execute()).length > MAX_IMPORTS_PER_ACCOUNT) {
    throw new TorporError("limit_exceeded", TOO_MANY);
  }
}

/** Resolves once the input is in hand, and converts it in the background. */
async function begin(
  parts: ImportParts,
  image: ImageRow,
  fetch: (workDir: string, signal: AbortSignal) => Promise<ImageSource>,
): Promise<Import> {
  await parts.store.write((tx) => admitImport(tx, image));
  const workDir = join(parts.scratch, image.id);
  const watch = watchImport(parts, image);
  const { signal } = watch;
  const fetched = mkdir(workDir).then(() => fetch(workDir, signal));
  const done = parts.imports.run(image.id, async () => {
    using _watching = watch;
    try {
      return await convert(parts, image, { source: await fetched, workDir, signal });
    } catch (thrown) {
      const error = signal.aborted ? signal.reason : thrown;
      await parts.store.write((tx) =>
        amend(tx, image.id, { status: "FAILED", progress: null, errorMessage: messageOf(error) }),
      );
      throw error;
    } finally {
      await removeWorkDir(workDir);
    }
  });
  done.catch(() => {});
  await fetched.catch(() => done);
  return { image, done };
}

export function importArchive(
  parts: ImportParts,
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
      const shortage = bytes % 2 ** 24 < chunk.length && parts.disk.shortage();
      if (shortage) throw shortage;
      yield chunk;
    }
  }
  return begin(parts, newImage(parts, actor.accountId, name, "archive"), async (workDir, signal) => {
    const path = join(workDir, "archive");
    // A pipeline outlasts its signal while the sender is silent.
    await unlessAborted(signal, pipeline(withinLimits(), createWriteStream(path), { signal }));
    return { kind: "archive", path };
  });
}

export async function createImage(parts: ImportParts, actor: Actor, request: CreateImage): Promise<Import> {
  const { name, snapshotId, checkpointId = "", reference, credentials, insecure } = request;
  if (!reference) {
    const image = await (request.image
      ? tagImage(parts, actor, request.image, name)
      : imageFromSaved(parts, actor, name, snapshotId ? "snapshot" : "checkpoint", snapshotId ?? checkpointId));
    return { image, done: Promise.resolve(image) };
  }
  const parsed = parseReference(reference);
  using _counted = lookups.take(actor.accountId);
  // Every connection of the pull is checked too. This gives the usual mistakes an answer at once.
  if (!actor.admin && (insecure || (await isOnThisMachine(parsed)))) {
    throw new TorporError(
      "forbidden",
      "Only the admin may pull from the daemon's own machine, or with `insecure`. Upload an archive instead.",
    );
  }
  const addresses = actor.admin ? undefined : addressRule(parts.settings.egressAllowPrivate);
  const source = { kind: "registry", reference, credentials, insecure, addresses } as const;
  return begin(parts, newImage(parts, actor.accountId, name, reference), async () => source);
}

/** For a node whose imports can no longer finish. */
export async function failImports(tx: Tx, nodeId: string, errorMessage: string): Promise<void> {
  const failed = { status: "FAILED", progress: null, errorMessage } as const;
  await tx.updateTable("images").set(failed).where("status", "=", "IMPORTING").where("nodeId", "=", nodeId).execute();
}
