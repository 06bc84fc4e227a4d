import { join } from "node:path";
import { Piscina } from "piscina";
import { packageRoot } from "../host/paths.ts";
import { TorporError } from "../schema/errors.ts";
import type { Plan } from "./plan.ts";
import type { Parsed } from "./worker.ts";

const filename = join(packageRoot, "dist", "builds-worker.js");
const thread = new Piscina({ filename, minThreads: 0, maxThreads: 1, idleTimeout: 10_000, recordTiming: false });

/** The largest Dockerfiles take tenths of a second to read, so that is done in a thread of its own. */
export async function parseAside(text: string, target: string | undefined): Promise<Plan> {
  const parsed: Parsed = await thread.run({ text, target });
  if ("refusal" in parsed) throw new TorporError("invalid_request", parsed.refusal);
  return parsed.plan;
}
