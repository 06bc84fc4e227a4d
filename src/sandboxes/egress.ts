import type { Core } from "./core.ts";

export function watchEgress(_core: Core): void {}
