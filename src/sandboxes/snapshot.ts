/** Copies of a sandbox's state that leave the sandbox as it is. */

import { admitBytes } from "../accounts/limits.ts";
import type { Save } from "../engine/engine.ts";
import { isRunnable, isSynced, type StatePins } from "../engine/state.ts";
import { hasCode, messageOf, TorporError } from "../schema/errors.ts";
import type { TakeSaved } from "../schema/saved.ts";
import { MIB } from "../schema/units.ts";
import type { NewSaved } from "../snapshots/snapshots.ts";
import { requireFreeSavedName, type SavedType } from "../snapshots/snapshots.ts";
import { afterCommit, type Tx } from "../store/store.ts";
import type { SavedRow } from "../store/tables.ts";
import { publishVolumes } from "../volumes/mounts.ts";
import type { Locked, Uses } from "./locked.ts";
import { requireStatus } from "./status.ts";

type Parts = Uses<"store" | "engine" | "disk" | "clock">;

/**
 * The sandbox's state as of now, pinned. A paused sandbox is not woken, and a running one carries on. `record` is called
 * in the transaction that stores a running one's new state, if there is one.
 */
export async function currentState(
  parts: Parts,
  pins: StatePins,
  sandbox: Locked,
  keep: "all" | "files",
  record?: (tx: Tx, save: Save) => Promise<void>,
): Promise<Save> {
  const { store, engine, disk, clock } = parts;
  const recordAlone = async (save: Save): Promise<Save> => {
    if (record) await store.write((tx) => record(tx, save));
    return save;
  };
  if (requireStatus(sandbox.row, "RUNNING", "PAUSED").status === "PAUSED") {
    const state = await pins.require(sandbox.id);
    return recordAlone({ state, synced: isSynced(state) });
  }
  const vm = await sandbox.connectedVm();
  disk.require(Math.min(vm.costs.memoryBytes(), sandbox.row.memoryMiB * MIB));
  let save: Save;
  try {
    save = await vm.save(pins, { keep, runsOn: true });
    const { state } = save;
    const commit = (vmId: string): Promise<unknown> =>
      store.write(async (tx) => {
        await sandbox.storeState(tx, state);
        await publishVolumes(tx, engine.states, sandbox.row, state);
        await sandbox.change(tx, { vmId, savedAt: clock.now() });
        await record?.(tx, save);
      });
    if (isRunnable(state)) await vm.moveOnto(state, commit);
  } catch (cause) {
    if (hasCode(cause, "conflict", "limit_exceeded", "guest_error")) throw cause;
    throw new TorporError("internal", `The sandbox could not be saved, and is unchanged: ${messageOf(cause)}`, {
      cause,
    });
  } finally {
    await vm.continue();
  }
  return isRunnable(save.state) ? save : recordAlone(save);
}

/** Calls `onStored` as soon as the copy is durable, which is before a running sandbox carries on. */
export async function takeSaved(
  parts: Parts & Uses<"snapshots">,
  sandbox: Locked,
  type: SavedType,
  options: TakeSaved & Partial<NewSaved>,
  onStored: (saved: SavedRow) => void,
): Promise<void> {
  const { store, engine, snapshots } = parts;
  const { id, accountId } = sandbox.row;
  await requireFreeSavedName(store.db, { id, type, accountId, name: options.name ?? null });
  await admitBytes(store.db, accountId);
  using pins = engine.states.pin();
  await currentState(parts, pins, sandbox, type === "snapshot" ? "all" : "files", async (tx, { state, synced }) => {
    if (type === "checkpoint" && !synced) {
      const message = "The guest did not write its files out, so a checkpoint would lack its newest writes.";
      throw new TorporError("guest_error", `${message} A snapshot keeps them, with its memory.`);
    }
    const saved = await snapshots.add(tx, sandbox.row, { kind: "manual", ...options, type }, state);
    await admitBytes(tx, accountId);
    afterCommit(tx, () => onStored(saved));
  });
}
