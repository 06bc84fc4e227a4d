import type { Ledger } from "../billing/ledger.ts";
import type { Runnable } from "../engine/state.ts";
import type { Uses } from "./locked.ts";
import type { Origin } from "./origins.ts";

export type ExpectParts = Uses<"engine" | "store" | "clock" | "log"> & { ledger: Ledger };

/** Has the engine keep a copy waiting. The time for which an account's code runs in it is billed to `payer`. */
export function expectCopies(
  { engine, store, clock, ledger, log }: ExpectParts,
  state: Runnable,
  { warmUp, inherited: { cpuCores, memoryMiB } }: Origin,
  payer: { accountId: string; sandboxId: string },
): void {
  const bill = (ms: number): void => {
    const use = { ...payer, kind: "running", cpuCores, memoryMiB } as const;
    store
      .write((tx) => ledger.billPast(tx, clock.now(), Math.ceil(ms), use), { durable: false })
      .catch((error: unknown) => log.warn({ err: error, ...payer }, "a warm-up could not be billed"));
  };
  engine.expectCopies(state, warmUp && { command: warmUp.command, ...(warmUp.billed && { bill }) });
}
