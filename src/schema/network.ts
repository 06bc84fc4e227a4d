import { z } from "zod";
import { text } from "./basics.ts";

const Rules = z
  .array(text(300).trim())
  .max(1000)
  .describe("Host names, `*.` wildcards, addresses and CIDRs, each with an optional `:port`");

/** With neither list, every public address is allowed. */
export const EgressPolicy = z
  .strictObject({ allow: Rules.optional(), deny: Rules.optional() })
  .refine((policy) => !(policy.allow && policy.deny), "give `allow` or `deny`, not both");
export type EgressPolicy = z.output<typeof EgressPolicy>;
