import type { Core } from "../sandboxes/core.ts";
import type { App } from "./app.ts";

export function portRoutes(_app: App, _core: Core): void {}
