import { defineConfig } from "vitest/config";

const files = (...names: string[]): string[] => names.map((name) => `test/${name}.test.ts`);

/** These start no VM and need no set-up. */
const FAST = ["src/**/*.test.ts", ...files("rules/**/*")];

/** These need PostgreSQL, S3 or a browser, or are slow or install packages, so only `npm run test:all` runs them. */
const SLOW = files(
  ...["slow/**/*", "cluster", "dashboard", "postgres-commit", "setup"],
  ...["reliability/*", "lifecycle-failures", "saved-storage"],
  ...["python", "client-package", "examples"],
  ...["base-image", "demo", "free-memory", "image-convert", "ports/ssh", "warm", "time", "boot"],
  ...["travel", "shrink", "sdk-features", "cli-features", "team"],
);

/** It runs last and alone, since its VMs would starve another test for longer than that one's time limits. */
const CROWD = files("crowd");

/** A repeat is for its SQL, so of the files that need VMs, only those with many statements of their own are here. */
const AGAIN_ON_POSTGRES = files(
  ...["accounts", "api", "e2b/sandboxes"],
  "rules/{billing,idle,keys,lifecycle,limits,model,room,shared-images,shrink,timers,unused,webhooks}",
);

/** The warm cache must be only a cache, so these hold without it too. */
const AGAIN_WITHOUT_WARM_CACHE = files("lifecycle", "lifecycle-failures", "reliability/crashes", "reliability/damage");

const REPEATS = [
  ["postgres", AGAIN_ON_POSTGRES, { TEST_DATABASE: "postgres" }],
  ["no-warm-cache", AGAIN_WITHOUT_WARM_CACHE, { TEST_WARM_CACHE_MIB: "0" }],
] as const;

const TIMEOUT_MS = 240_000 * Number(process.env.TEST_SLOWNESS ?? 1);

const project = (name: string, include: string[], more: object = {}) => ({
  extends: true as const,
  test: { name, include, ...more },
});

export default defineConfig(({ mode }) => ({
  test: {
    // Emulated guests are slow on a busy machine; these only catch hangs.
    testTimeout: TIMEOUT_MS,
    hookTimeout: TIMEOUT_MS,
    // A test waits for timers about a third of the time, so three fill two cores.
    maxWorkers: 3,
    // A test that lacks its S3 keys must fail, and never ask a cloud's metadata service for others.
    env: { AWS_EC2_METADATA_DISABLED: "true" },
    tags: [{ name: "slow", description: "A slow test in a file of quick ones. Only `npm run test:all` runs it." }],
    projects: [
      // Loading the daemon takes longer than most of these files, so they share their modules.
      project("fast", FAST, { isolate: false }),
      project("vm", files("**/*"), { exclude: [...FAST, ...SLOW, ...CROWD] }),
      project("slow", SLOW),
      project("crowd", CROWD, { sequence: { groupOrder: 1 } }),
      // Only `--mode all` repeats files under other settings, so that `vitest run FILE` runs a file once.
      ...(mode === "all" ? REPEATS.map(([name, include, env]) => project(name, include, { env })) : []),
    ],
  },
  oxc: { target: "node20" },
}));
