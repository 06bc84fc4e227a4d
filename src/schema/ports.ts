import { z } from "zod";
import { ById } from "./basics.ts";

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

export const ByPort = ById.extend({ port: z.coerce.number<number>().pipe(PortNumber) });

export const HostKey = z
  .object({ publicKey: z.string().describe("As in `known_hosts`: the type, a space and base64") })
  .meta({ id: "HostKey" });
export type HostKey = z.output<typeof HostKey>;
