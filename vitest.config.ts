import { defineConfig } from "vitest/config";

/** The files that lean on the database most. */
const ALSO_ON_POSTGRES = [
  "accounts",
  "api",
  "billing",
  "e2b/sandboxes",
  "images",
  "lifecycle",
  "limits",
  "model",
  "saved",
  "volumes",
];

/** It runs last and alone, since its VMs would starve another test for longer than that one's time limits. */
const CROWD = "test/crowd.test.ts";

const TIMEOUT_MS = 240_000 * Number(process.env.TEST_SLOWNESS ?? 1);

export default defineConfig({
  test: {
    // Emulated guests are slow on a busy machine; these only catch hangs.
    testTimeout: TIMEOUT_MS,
    hookTimeout: TIMEOUT_MS,
    maxWorkers: 2,
    projects: [
      { extends: true, test: { name: "sqlite", include: ["src/**/*.test.ts", "test/**/*.test.ts"], exclude: [CROWD] } },
      { extends: true, test: { name: "crowd", include: [CROWD], sequence: { groupOrder: 1 } } },
      {
        extends: true,
        test: {
          name: "postgres",
          include: ALSO_ON_POSTGRES.map((name) => `test/${name}.test.ts`),
          env: { TEST_DATABASE: "postgres" },
        },
      },
    ],
  },
  oxc: { target: "node20" },
});
