import type { FastifyInstance } from "fastify";
import type { Core } from "../sandboxes/core.ts";

export async function dashboardRoutes(_app: FastifyInstance, _core: Core, _adminKey: string): Promise<void> {}

export function signInLink(_core: Core, url: string): string {
  return url;
}
