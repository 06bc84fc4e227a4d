/** The ordinary tests that other hosts must pass too. */
export const SUITE = process.env.SOAK_SUITE ?? "test/lifecycle.test.ts test/time.test.ts";
