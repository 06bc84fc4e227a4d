import fc from "fast-check";
import { test } from "vitest";
import { useAgentFuzzer } from "../test/reliability/support/agent-fuzz.ts";
import {
  framesParseAlikeHoweverTheyAreCut,
  liesGiveAResultOrAClearError,
} from "../test/reliability/support/lying-agent.ts";

const ROUNDS = Number(process.env.SOAK_FUZZ_ROUNDS ?? 50);
const fuzzAgent = useAgentFuzzer();

test(`${ROUNDS} rounds of 10,000 requests to the agent and 1,000 cases of each property of the daemon`, async () => {
  for (let round = 0; round < ROUNDS; round++) {
    await fuzzAgent(Math.floor(Math.random() * 2 ** 31), 10_000);
    fc.assert(framesParseAlikeHoweverTheyAreCut, { numRuns: 1000 });
    await fc.assert(liesGiveAResultOrAClearError, { numRuns: 1000 });
  }
});
