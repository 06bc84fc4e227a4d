/** What a daemon does beyond one machine: its lease if it has PostgreSQL, and its copies if it has S3. */
import { hash, randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { ADMIN_ID } from "../accounts/actor.ts";
import { Queues } from "../async/queues.ts";
import { messageOf, TorporError } from "../schema/errors.ts";
import { sharedValue } from "../store/store.ts";
import type { Bucket } from "./bucket.ts";
import { fetchFromAfar } from "./fetch.ts";
import { keepLease } from "./lease.ts";
import { Link } from "./link.ts";
import { declareLost } from "./loss.ts";
import type { Uses } from "./parts.ts";
import { rehomeDue } from "./placement.ts";
import { adoptBucket, collectCopies, evictCold, replicate, upload } from "./replicate.ts";

/** Lets a pause's answer go out first, and lets a quick resume and pause make the copy needless. */
const COPY_DELAY_MS = 250;
const COPY_RETRY_MS = 3000;
const UPKEEP_MS = 2000;
const CLEAR_UP_EVERY = 5;

export interface Cluster {
  /** Absent on a single machine. */
  link: Link | undefined;
  /** Resolves if the other nodes have declared this one lost. */
  lost: Promise<void>;
  /** For a node that is drained: hands its sandboxes to the others now, if S3 has them all. */
  leave(): Promise<void>;
  close(): Promise<void>;
}

/** Runs `work` again and again until the signal aborts. `pause` decides when. */
async function loop(
  { log }: Uses<"log">,
  what: string,
  signal: AbortSignal,
  work: () => Promise<void>,
  pause: (failed: boolean) => Promise<unknown>,
): Promise<void> {
  for (let failing = false; !signal.aborted; await pause(failing).catch(() => {})) {
    failing = await work().then(
      () => false,
      (err: unknown) => {
        if (!failing && !signal.aborted) log.warn({ err }, `${what} failed; will retry`);
        return true;
      },
    );
  }
}

function keepCopying(
  parts: Uses<"log" | "node" | "states" | "store">,
  bucket: Bucket,
  signal: AbortSignal,
): Promise<void> {
  const queue = new Queues();
  let adopted = false;
  const copy = (): Promise<void> =>
    queue.run("copies", async () => {
      if (!adopted) await adoptBucket(parts, bucket);
      adopted = true;
      await replicate(parts, bucket, signal);
    });
  parts.states.copyNow = (blob) => queue.run("copies", () => upload(parts, bucket, blob, signal));
  parts.node.finishCopies = () =>
    copy().catch((cause: unknown) => {
      throw new TorporError(
        "unavailable",
        `The sandboxes are suspended, but not all are in S3 yet: ${messageOf(cause)}`,
        { cause },
      );
    });
  let stored = new AbortController();
  parts.states.on("stored", () => stored.abort()).on("copyLost", () => stored.abort());
  signal.addEventListener("abort", () => stored.abort());
  return loop(parts, "copying to S3", signal, copy, async (failed) => {
    if (!failed) await sleep(60_000, undefined, { signal: stored.signal }).catch(() => {});
    await sleep(failed ? COPY_RETRY_MS : COPY_DELAY_MS, undefined, { signal });
    stored = new AbortController();
  });
}

/** So that this node's admin key also opens the node that a request is passed to. */
function shareAdminKey({ store, node, clock }: Uses<"clock" | "node" | "store">, adminKey: string): Promise<void> {
  const key = {
    id: node.id.replace("nod", "key"),
    accountId: ADMIN_ID,
    hash: hash("sha256", adminKey),
    hint: adminKey.slice(-4),
  };
  return store.write(async (tx) => {
    await tx.deleteFrom("apiKeys").where("id", "=", key.id).execute();
    await tx
      .insertInto("apiKeys")
      .values({ ...key, scope: "full", createdAt: clock.now() })
      .onConflict((conflict) => conflict.doNothing())
      .execute();
  });
}

export async function startCluster(parts: Uses, adminKey: string): Promise<Cluster> {
  const { databaseUrl, s3Url, apiKey } = parts.settings;
  const closing = new AbortController();
  const { signal } = closing;
  // First, since the lease has been running down since the database was opened.
  const lease = databaseUrl ? keepLease(parts, signal) : undefined;
  const bucket = s3Url ? new (await import("./bucket.ts")).Bucket(s3Url) : undefined;
  const link = databaseUrl
    ? new Link(await sharedValue(parts.store, "linkSecret", () => randomBytes(32).toString("hex")))
    : undefined;
  // A key that a person chose may be weak, so its hash is not stored; every node is given that one.
  if (link && !apiKey) await shareAdminKey(parts, adminKey);
  fetchFromAfar(parts, bucket, link);

  let rounds = 0;
  const upkeep = async (): Promise<void> => {
    if (link) {
      const present = await parts.store.db.selectFrom("nodes").select("id").where("status", "!=", "LOST").execute();
      link.cutUnless((nodeId) => present.some(({ id }) => id === nodeId));
      await rehomeDue(parts);
    }
    if (++rounds % CLEAR_UP_EVERY || !parts.store.isChecked) return;
    if (link) await parts.states.collector.sweep();
    if (bucket) await evictCold(parts, bucket).then(() => collectCopies(parts, bucket));
  };
  const loops = [
    (link || bucket) && loop(parts, "upkeep", signal, upkeep, () => sleep(UPKEEP_MS, undefined, { signal })),
    bucket && keepCopying(parts, bucket, signal),
  ];

  return {
    link,
    lost: new Promise((resolve) => lease?.then(() => signal.aborted || resolve())),
    async leave(): Promise<void> {
      if (!link || !bucket) return;
      closing.abort();
      await declareLost(parts, parts.node.id);
    },
    async close(): Promise<void> {
      closing.abort();
      link?.close();
      bucket?.close();
      await Promise.all([...loops, lease]);
    },
  };
}
