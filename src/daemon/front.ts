import { createServer, type RequestListener, type Server } from "node:http";
import type { Core } from "../sandboxes/core.ts";

export function createFront(_core: Core, _adminKey: string, api: RequestListener): Server {
  // Uploads and commands take as long as they take. Idle connections outlast those of clients, so none is cut mid-reuse.
  return createServer({ requestTimeout: 0, headersTimeout: 60_000, keepAliveTimeout: 120_000 }, api);
}
