import fc from "fast-check";
import { test } from "vitest";
import { useAgentFuzzer } from "./support/agent-fuzz.ts";
import { framesParseAlikeHoweverTheyAreCut, liesGiveAResultOrAClearError } from "./support/lying-agent.ts";

const fuzzAgent = useAgentFuzzer();

test("the agent survives malformed requests under sanitizers, and a new session then works", () =>
  fuzzAgent(1, 10_000));

test("the daemon parses the agent's frames alike however they are cut", () =>
  fc.assert(framesParseAlikeHoweverTheyAreCut, { seed: 1, numRuns: 500 }));

test("whatever an agent answers, a call gives a result or a clear error", () =>
  fc.assert(liesGiveAResultOrAClearError, { seed: 1, numRuns: 1000 }));
