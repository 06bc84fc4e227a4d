import { defineConfig } from "vitest/config";

const HOUR_MS = 3_600_000;

export default defineConfig({
  test: { include: ["soak/*.{soak,test}.ts"], testTimeout: 4 * HOUR_MS, hookTimeout: HOUR_MS, fileParallelism: false },
  oxc: { target: "node20" },
});
