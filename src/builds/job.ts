/** One build, from its first step to its image or its failure. */
import { hash } from "node:crypto";
import type { Logger } from "pino";
import { isRunnable, type SavedState, type StatePins } from "../engine/state.ts";
import { readyImage } from "../images/from-saved.ts";
import { findOwnImage, newImage, replaceImage } from "../images/images.ts";
import { startOf } from "../sandboxes/origins.ts";
import { messageOf, TorporError } from "../schema/errors.ts";
import type { Tx } from "../store/store.ts";
import type { BuildRow } from "../store/tables.ts";
import { NO_ENV } from "../store/vault.ts";
import { Builder, type BuilderParts } from "./builder.ts";
import type { Context } from "./context.ts";
import { type Job, type Progress, sizeOf, Workplace } from "./workplace.ts";

const FAILURE_KEPT_SECS = 24 * 3600;

export type JobParts = BuilderParts & { log: Logger };

/** Returns false if it has ended already, as it has if it was cancelled. */
export async function endBuild(
  tx: Tx,
  id: string,
  outcome: Partial<BuildRow> & Pick<BuildRow, "status" | "endedAt">,
): Promise<boolean> {
  const ended = await tx
    .updateTable("builds")
    .set(outcome)
    .where("id", "=", id)
    .where("endedAt", "is", null)
    .executeTakeFirst();
  return ended.numUpdatedRows > 0n;
}

/** Gives what makes the image in the transaction that ends the build, so that a crash leaves both or neither. */
async function finish(
  parts: JobParts,
  { order, log }: Job,
  pins: StatePins,
  builder: Builder,
  workplace: Workplace,
  built: Progress,
) {
  const { store, engine } = parts;
  const { actor, name, aliases = [], ready } = order;
  const size = sizeOf(built);
  let state: SavedState = { ...built.files, defaults: built.config };
  const start = startOf(order, {}, state);
  const source = `build ${hash("sha256", JSON.stringify([built.key, built.config, size, start, ready])).slice(0, 16)}`;
  const before = await findOwnImage(store.db, actor, name);
  // The image that is there has its templates, and its saved processes.
  const same = before?.source === source && !order.noCache ? await pins.read(before.id) : undefined;
  if (same) state = same;
  else if (start) {
    builder.begin({ where: "start", text: [start].flat().join(" ").slice(0, 200) });
    state = await workplace.saveWhenReady(pins, built, start);
    if (isRunnable(state)) state = await engine.shareAmong(pins, state, Number.POSITIVE_INFINITY);
  }
  builder.place = undefined;
  const readiedBy = !same && start && ready ? workplace.sandbox?.id : undefined;
  await workplace[Symbol.asyncDispose]();
  log.say(same ? `The image ${name} is up to date.` : `Saved the image ${name}.`);
  const imageNamed = (each: string) => ({
    ...readyImage(newImage(parts, actor.accountId, each, source), state, {
      ...size,
      image: each,
      env: NO_ENV,
      egress: {},
      volumes: [],
      start,
      ready: start ? ready : undefined,
    }),
    ...(same && { sizeBytes: before?.sizeBytes ?? 0 }),
  });
  const images = [...(same ? [] : [name]), ...aliases].map(imageNamed);
  return {
    imageId: (same ? before : images[0])?.id ?? null,
    readiedBy,
    async store(tx: Tx): Promise<void> {
      for (const image of images) await replaceImage(engine, tx, image, state);
    },
  };
}

/** However it goes, the build's record says so, and its sandbox has ended. */
export async function runJob(parts: JobParts, job: Job, uploads: ReadonlyMap<string, Context>): Promise<void> {
  const { store, engine, sandboxes, clock } = parts;
  const { id, log, signal } = job;
  using pins = engine.states.pin();
  await using workplace = new Workplace(parts, job);
  const builder = new Builder(parts, job, pins, workplace, uploads);
  try {
    const {
      imageId,
      readiedBy,
      store: storeImages,
    } = await finish(parts, job, pins, builder, workplace, await builder.build());
    await log.save();
    await store.write(
      async (tx) => (await endBuild(tx, id, { status: "READY", imageId, endedAt: clock.now() })) && storeImages(tx),
    );
    // It fails if the image has gone already, and the build is over either way.
    if (imageId && readiedBy) await sandboxes.expectCreates(job.order.actor, imageId, readiedBy).catch(() => {});
  } catch (thrown) {
    const [error, { place }, { sandbox }] = [signal.aborted ? signal.reason : thrown, builder, workplace];
    if (!(error instanceof TorporError)) parts.log.warn({ err: error, build: id }, "build failed");
    const lastLines = log.lastLines().map((line) => `\n${line}`);
    const errorMessage = `The build failed${place ? ` at ${place.where} (${place.text})` : ""}: ${messageOf(error)}${lastLines.join("")}`;
    const saving =
      sandbox &&
      !signal.aborted &&
      sandboxes.takeSaved(sandbox.id, "checkpoint", { kind: "build", ttlSecs: FAILURE_KEPT_SECS });
    const checkpointId = (saving && (await saving.catch(() => undefined))?.id) || null;
    await Promise.allSettled([workplace[Symbol.asyncDispose](), log.save()]);
    const outcome = {
      status: "FAILED",
      errorMessage,
      failedStep: place?.where ?? null,
      checkpointId,
      endedAt: clock.now(),
    } as const;
    await store.write((tx) => endBuild(tx, id, outcome));
  }
}
