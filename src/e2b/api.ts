import type { FastifyInstance } from "fastify";
import type { Core } from "../sandboxes/core.ts";

export async function e2bApi(_app: FastifyInstance, _core: Core, _adminKey: string): Promise<void> {}
