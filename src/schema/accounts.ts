import { z } from "zod";
import { Name, Timestamp } from "./basics.ts";

const Limit = z.number().int().min(0).nullable();

export const Limits = z
  .strictObject({ activeSandboxes: Limit, cpuCores: Limit, memoryMiB: Limit, storedBytes: Limit })
  .partial()
  .describe("Null or absent is no limit");
export type Limits = z.output<typeof Limits>;

export const Account = z
  .object({ id: z.string(), name: z.string(), admin: z.boolean(), limits: Limits, createdAt: Timestamp })
  .meta({ id: "Account" });
export type Account = z.output<typeof Account>;

export const NewAccount = Account.extend({ apiKey: z.string().describe("Shown only here") });
export type NewAccount = z.output<typeof NewAccount>;

export const CreateAccount = z.strictObject({ name: Name, limits: Limits.default({}) });
export type CreateAccount = z.output<typeof CreateAccount>;

export const UpdateAccount = z.strictObject({
  name: Name.optional(),
  limits: Limits.optional().describe("Changes only the limits that it names"),
});
export type UpdateAccount = z.output<typeof UpdateAccount>;

export const ApiKey = z
  .object({ id: z.string(), hint: z.string().describe("Its last four characters"), createdAt: Timestamp })
  .meta({ id: "ApiKey" });
export type ApiKey = z.output<typeof ApiKey>;

export const NewApiKey = ApiKey.extend({ apiKey: z.string().describe("Shown only here") });
export type NewApiKey = z.output<typeof NewApiKey>;
