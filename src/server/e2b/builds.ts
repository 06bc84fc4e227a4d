/** E2B's template builds, on Torpor's builder. A template's id is its image's name, so it outlasts each build. */
import type { FastifyInstance, FastifyRequest } from "fastify";
import { z } from "zod";
import { sameSecret } from "../../accounts/keys.ts";
import { findBuild, readLog } from "../../builds/records.ts";
import { callerScheme } from "../../cluster/scheme.ts";
import { splitTag } from "../../images/images.ts";
import { Name, Reference, text } from "../../schema/basics.ts";
import { hasCode, TorporError } from "../../schema/errors.ts";
import { CreateSandbox } from "../../schema/sandboxes.ts";
import { bodyOf } from "../http/app.ts";
import { parse } from "../http/failures.ts";
import type { Uses } from "../http/services.ts";
import { planOf, StartBuild } from "./build-plan.ts";

type Services = Uses<"builds" | "store" | "vault">;

const PAGE_LINES = 100;
/** What the built-in images take of a disk, rounded up. */
const IMAGE_GIB = 3;
const STATUSES = { WAITING: "waiting", BUILDING: "building", READY: "ready", FAILED: "error", CANCELLED: "error" };

export const Tags = z.array(text(128).regex(/^[\w.-]+$/, "a tag has letters, digits, `.`, `_` and `-`")).max(32);

const Request = z.object({
  name: Name,
  tags: Tags.nullish(),
  cpuCount: CreateSandbox.shape.cpuCores,
  memoryMB: CreateSandbox.shape.memoryMiB,
  minFreeDiskMb: z
    .number()
    .min(0)
    .max(120 * 1024)
    .nullish(),
});
const Path = z.object({
  id: Reference,
  buildId: Reference.default(""),
  hash: z
    .string()
    .regex(/^\w{0,128}$/)
    .default(""),
});

function pathOf({ params }: FastifyRequest): z.output<typeof Path> {
  return parse(Path, params, "path");
}

function uploadSignature({ vault }: Uses<"vault">, buildIds: string, hash: string): string {
  return vault.sign(`upload ${buildIds} ${hash}`);
}

/** The node of the build that a path names, or else of the latest that waits under a template's name. */
function nodeFinder({ store }: Uses<"store">) {
  return async (request: FastifyRequest): Promise<string | undefined> => {
    const { id, buildId } = pathOf(request);
    const waiting = await store.db
      .selectFrom("builds")
      .select(["id", "name", "nodeId"])
      .where("status", "=", "WAITING")
      .orderBy("createdAt", "desc")
      .execute();
    return waiting.find((build) => (buildId ? build.id === buildId : splitTag(build.name).repository === id))?.nodeId;
  };
}

export function buildRoutes(app: FastifyInstance, services: Services): void {
  const { builds, store } = services;
  const config = { nodeOf: nodeFinder(services) };

  app.post("/v3/templates", async ({ actor, body }, reply) => {
    const { name: given, tags, cpuCount: cpuCores, memoryMB: memoryMiB, minFreeDiskMb } = parse(Request, body, "body");
    const { repository, tag } = splitTag(given);
    const all = [...new Set([...(given === repository ? [] : [tag]), ...(tags ?? [])])];
    const [name = repository, ...aliases] = all.map((each) => parse(Name, `${repository}:${each}`, "name"));
    const diskGiB = minFreeDiskMb ? IMAGE_GIB + Math.ceil(minFreeDiskMb / 1024) : undefined;
    const { id } = await builds.open({ actor, name, aliases, cpuCores, memoryMiB, diskGiB });
    const names = [repository];
    return reply.code(202).send({
      templateID: repository,
      buildID: id,
      names,
      aliases: names,
      tags: all.length ? all : ["default"],
      public: false,
    });
  });

  app.get("/templates/:id/files/:hash", { config }, (request, reply) => {
    const { id, hash } = pathOf(request);
    const waiting = builds.waiting(request.actor.accountId).filter(({ name }) => splitTag(name).repository === id);
    if (waiting.length === 0) throw new TorporError("not_found", `No build of "${id}" is waiting for files.`);
    // The call does not say which build of the template it is for, so the files go to each that lacks them.
    const ids = waiting.map((build) => build.id).join(",");
    const origin = `${callerScheme(request.raw)}://${request.host}`;
    const url = `${origin}/templates/${encodeURIComponent(id)}/uploads/${hash}?builds=${ids}&signature=${uploadSignature(services, ids, hash)}`;
    return reply.code(201).send({ present: waiting.every((build) => build.has(hash)), url });
  });

  app.post("/v2/templates/:id/builds/:buildId", { config }, async (request, reply) => {
    const { id } = await findBuild(store.db, request.actor, pathOf(request).buildId);
    try {
      const body = parse(StartBuild, request.body, "body");
      const { startCmd, readyCmd, force, fromImageRegistry } = body;
      const start = startCmd || (readyCmd ? "true" : undefined);
      await builds.start(id, {
        plan: planOf(body),
        start,
        ready: readyCmd || undefined,
        noCache: force ?? false,
        credentials: fromImageRegistry ?? undefined,
      });
    } catch (error) {
      // The client makes no second attempt, so the build would only wait.
      if (!hasCode(error, "conflict")) await builds.cancel(request.actor, id);
      throw error;
    }
    return reply.code(202).send();
  });

  app.get("/templates/:id/builds/:buildId/status", async (request) => {
    const { logsOffset: offset } = parse(
      z.object({ logsOffset: z.coerce.number().int().min(0).default(0) }),
      request.query,
      "querystring",
    );
    const { build, lines } = await readLog(store.db, request.actor, pathOf(request).buildId, {
      offset,
      limit: PAGE_LINES,
    });
    const step = build.failedStep === "start" ? "finalize" : (build.failedStep?.replace("step ", "") ?? "base");
    return {
      ...{ templateID: splitTag(build.name).repository, buildID: build.id, status: STATUSES[build.status], logs: [] },
      logEntries: lines.map(({ text: message, at: timestamp }) => ({ timestamp, level: "info", message })),
      ...(build.errorMessage && { reason: { message: build.errorMessage, step } }),
    };
  });
}

/** A client sends its files with no key, so the URL that it was given is signed. */
export function uploadRoute(app: FastifyInstance, services: Services): void {
  app.put("/templates/:id/uploads/:hash", { config: { nodeOf: nodeFinder(services) } }, async (request, reply) => {
    const { hash } = pathOf(request);
    const { builds, signature } = parse(
      z.object({ builds: text(1024), signature: text(128) }),
      request.query,
      "querystring",
    );
    if (!sameSecret(signature, uploadSignature(services, builds, hash)))
      throw new TorporError("unauthorized", "The signature is wrong.");
    await services.builds.upload(builds.split(","), hash, bodyOf(request));
    return reply.send();
  });
}
