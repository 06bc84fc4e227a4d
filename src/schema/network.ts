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

export const PortNumber = z.number().int().min(1).max(65535);

export const OpenPort = z.strictObject({ port: PortNumber, public: z.boolean().default(false) });

export const Port = z
  .object({
    port: PortNumber,
    public: z.boolean(),
    url: z.string().describe("For a private port, this carries the token"),
    token: z.string().nullable().describe("May be sent as `X-Torpor-Token` instead; null for a public port"),
  })
  .meta({ id: "Port" });
export type Port = z.output<typeof Port>;
