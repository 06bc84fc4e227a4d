import { afterAll, beforeAll } from "vitest";
import { TestDaemon } from "./daemon.ts";

/** One daemon for the whole test file. */
export function useDaemon(env: Record<string, string> = {}) {
  const daemon = new TestDaemon(env);
  beforeAll(() => daemon.start());
  afterAll(() => daemon.destroy());
  return daemon;
}
