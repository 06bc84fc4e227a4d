import { randomBytes } from "node:crypto";
import { named } from "../accounts/actor.ts";
import { admitBytes } from "../accounts/limits.ts";
import { allDone } from "../async/all-done.ts";
import type { Vm } from "../engine/engine.ts";
import { ownBytes, type SavedState, type StatePins, startsAfresh, withVolumes } from "../engine/state.ts";
import { msSince } from "../events/events.ts";
import { hasCode, messageOf, TorporError } from "../schema/errors.ts";
import { newId } from "../schema/ids.ts";
import type { CreateSandbox } from "../schema/sandboxes.ts";
import type { Settings } from "../settings/settings.ts";
import type { Tx } from "../store/store.ts";
import { fromJson, type SandboxRow, toJson } from "../store/tables.ts";
import { reserveVolumes } from "../volumes/mounts.ts";
import { type ExpectParts, expectCopies } from "./expect-copies.ts";
import type { Locked, Uses } from "./locked.ts";
import type { Origin } from "./origins.ts";
import { provision } from "./provision.ts";
import type { Records } from "./records.ts";
import type { Update } from "./update.ts";
import { columnsOf, requireFreeSandboxName } from "./update.ts";

export interface CreateOptions extends Omit<CreateSandbox, keyof Update>, Update {
  annotations?: Record<string, unknown>;
  ports?: { port: number; public: boolean }[];
}

export function newRow(
  parts: Uses<"clock" | "vault"> & { settings: Settings; nodeId: string },
  accountId: string,
  { inherited, parentId }: Origin,
  request: CreateOptions,
): SandboxRow {
  const { settings, nodeId, clock, vault } = parts;
  const now = clock.now();
  const outbound = toJson(inherited.outbound ?? {});
  const { image, cpuCores, memoryMiB, diskGiB } = inherited;
  return {
    id: newId("sbx"),
    ...named(null),
    ...{ accountId, nodeId, parentId, image, cpuCores, memoryMiB, diskGiB },
    ...{ status: "PENDING", active: 1, transition: null, requested: null, pausedBy: null, terminatedBy: null },
    ...{ vmId: null, errorMessage: null, recoveredFrom: null },
    ...{ createdAt: now, statusSince: now, savedAt: null, expiresAt: null, wakeAt: null, autoWakeAt: null },
    autoSuspendSecs: settings.autoSuspendTimeoutSecs,
    onIdle: settings.onIdle,
    idleWhen: settings.idleWhen,
    sleep: null,
    lastUsedAt: now,
    timeoutMinutes: null,
    onTimeout: "terminate",
    secret: randomBytes(32).toString("hex"),
    labels: toJson({}),
    env: toJson(inherited.env),
    outbound,
    start: toJson(inherited.start ?? null),
    egress: toJson(request.egress ?? inherited.egress),
    volumes: toJson(inherited.volumes),
    ports: toJson(request.ports ?? []),
    awakeHolds: toJson([]),
    annotations: toJson(request.annotations ?? {}),
    ...columnsOf(
      parts,
      { createdAt: now, outbound },
      {
        ...request,
        env: request.env && { ...vault.openEnv(inherited.env), ...request.env },
        secrets: request.secrets && { ...inherited.outbound?.secrets, ...request.secrets },
      },
    ),
  };
}

export interface Creation {
  origin: Origin;
  request: CreateOptions;
  cause: "user" | "fork";
}

/** Starts sandboxes whose rows are yet to be inserted. Either all of them come back RUNNING, or none exists. */
export async function create(
  parts: Uses & ExpectParts & { records: Records },
  pins: StatePins,
  all: Locked[],
  { origin, request, cause }: Creation,
): Promise<SandboxRow[]> {
  const { store, engine, room, records, log } = parts;
  const began = performance.now();
  const { row: first } = all[0] as Locked;
  const insert = async (tx: Tx): Promise<{ volumes: SandboxRow["volumes"]; states: SavedState[] }> => {
    // Only a create of one sandbox can have a name or ask for volumes.
    await requireFreeSandboxName(tx, first);
    const { volumes: asked, states } = await reserveVolumes(tx, pins, first, request.volumes ?? []);
    const volumes = toJson([...origin.inherited.volumes, ...asked]);
    for (const { row } of all) await records.insert(tx, { ...row, volumes });
    return { volumes, states };
  };
  const { volumes, states } = await room.admit({ ...first, count: all.length }, insert);

  const vms = new Map<Locked, Vm>();
  try {
    const prepared = await origin.prepare();
    const unshared = (error: unknown) => (hasCode(error, "limit_exceeded") ? prepared : Promise.reject(error));
    const shared = all.length > 1 ? await engine.shareAmong(pins, prepared, all.length).catch(unshared) : prepared;
    const state = withVolumes(shared, states);
    const start = async (sandbox: Locked): Promise<void> => {
      const identity = {
        id: sandbox.id,
        parentId: origin.parentId,
        reason: origin.isCopy ? "fork" : "create",
      } as const;
      const vm = await engine.start(state, { owner: sandbox.id, identity, volumes: fromJson(volumes) });
      vms.set(sandbox, vm);
      await provision(parts, vm.guest, sandbox.row, { afresh: !origin.hasStarted || startsAfresh(state) });
    };
    await allDone(all.map(start));
    const event = { type: "sandbox.created", cause, detail: { durationMs: msSince(began) } } as const;
    // A template is nothing to go back to, but a snapshot or a checkpoint is.
    const savedAt = ownBytes(prepared) > 0 ? first.createdAt : null;
    await store.write(async (tx) => {
      for (const [sandbox, vm] of vms) {
        await sandbox.storeState(tx, state);
        await sandbox.change(tx, { status: "RUNNING", vmId: vm.id, savedAt, event });
      }
      // Its template may count towards the account.
      await admitBytes(tx, first.accountId);
    });
    for (const [sandbox, vm] of vms) sandbox.run(vm, state);
    expectCopies(parts, state, origin, { accountId: first.accountId, sandboxId: first.id });
    return all.map(({ row }) => row);
  } catch (error) {
    for (const vm of vms.values()) vm.destroy();
    await store.write(async (tx) => {
      for (const sandbox of all) await sandbox.erase(tx);
    });
    if (error instanceof TorporError) throw error;
    log.error({ err: error }, "create failed");
    throw new TorporError("internal", `The sandbox could not be started: ${messageOf(error)}`, { cause: error });
  }
}
