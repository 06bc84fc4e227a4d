/** A sandbox's own saved state: the one it is paused in, or else the one its VM was loaded from. */
import type { Lease } from "../states/collector.ts";
import { type Disk, filesOnly, isLoadable, type Loadable, type Manifest } from "../states/manifest.ts";
import { afterCommit, type Tx } from "../store/store.ts";
import { fromJson, type MountedVolume, type SandboxRow } from "../store/tables.ts";
import type { Core } from "./core.ts";

export async function readOwnState(lease: Lease, id: string): Promise<Manifest> {
  const state = await lease.read(id);
  if (!state) throw new Error(`Sandbox ${id} has no saved state.`);
  return state;
}

/** For a sandbox that is running. */
export async function readLoadedState(lease: Lease, id: string): Promise<Loadable> {
  const state = await readOwnState(lease, id);
  if (!isLoadable(state)) throw new Error(`Sandbox ${id} runs, but its state has no memory.`);
  return state;
}

/** The newest disks of a sandbox whose VM died, kept beside its last saved state. */
export function crashHolder(id: string): string {
  return `${id}:crash`;
}

/** The newest of its states that is wholly in S3, kept until a newer one is. */
export function replicaHolder(id: string): string {
  return `${id}:replica`;
}

export function isWriter(volume: MountedVolume): volume is MountedVolume & { volumeId: string } {
  return volume.volumeId !== null && !volume.readOnly;
}

/** Hands each volume that the sandbox writes its newest layers. */
export async function publishVolumes(core: Core, tx: Tx, row: SandboxRow, disks: readonly Disk[]): Promise<void> {
  for (const [i, volume] of fromJson(row.volumes).entries()) {
    if (!isWriter(volume)) continue;
    const state = filesOnly(disks.slice(i + 1, i + 2));
    await core.states.put(tx, { holder: volume.volumeId, accountId: row.accountId }, state);
    afterCommit(tx, () => core.compactor.consider(volume.volumeId, state));
  }
}

export async function putOwnState(core: Core, tx: Tx, row: SandboxRow, state: Manifest): Promise<void> {
  await core.states.put(tx, { holder: row.id, accountId: row.accountId }, state);
  afterCommit(tx, () => core.compactor.consider(row.id, state));
}
