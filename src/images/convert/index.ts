export type { ImageConfig } from "./config.ts";
export { makeEmptyDisk } from "./disk.ts";
