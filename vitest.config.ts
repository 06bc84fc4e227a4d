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

const TIMEOUT_MS = 240_000 * Number(process.env.TEST_SLOWNESS ?? 1);

export default defineConfig({
  test: {
    // Emulated guests are slow on a busy machine; these only catch hangs.
    testTimeout: TIMEOUT_MS,
    hookTimeout: TIMEOUT_MS,
    maxWorkers: 2,
    projects: [
      { extends: true, test: { name: "sqlite", include: ["src/**/*.test.ts", "test/**/*.test.ts"] } },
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
