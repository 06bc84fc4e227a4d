import type { Core } from "../sandboxes/core.ts";
import type { App } from "./app.ts";

export function egressRoutes(_app: App, _core: Core): void {}
