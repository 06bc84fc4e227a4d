/** Named disks that outlive sandboxes. */
import { rm } from "node:fs/promises";
import { join } from "node:path";
import { type Actor, ADMIN, named, notFound, referredTo, requireFreeName, visibleTo } from "../accounts/actor.ts";
import { admitBytes } from "../accounts/limits.ts";
import type { Engine } from "../engine/engine.ts";
import { ownBytes } from "../engine/state.ts";
import type { Clock } from "../host/clock.ts";
import type { DiskSpace } from "../host/disk.ts";
import type { Page } from "../schema/basics.ts";
import { TorporError } from "../schema/errors.ts";
import { newId } from "../schema/ids.ts";
import type { CreateVolume, Volume } from "../schema/saved.ts";
import { type Paging, readPage } from "../store/paging.ts";
import type { Db, Store, Tx } from "../store/store.ts";
import { toTimestamp, type VolumeRow } from "../store/tables.ts";

export async function findVolume(db: Db, actor: Actor, reference: string): Promise<VolumeRow> {
  const volume = await referredTo(actor, reference, db.selectFrom("volumes").selectAll()).executeTakeFirst();
  if (!volume) throw notFound("volume", reference);
  return volume;
}

export function listVolumes(db: Db, actor: Actor, paging: Paging): Promise<Page<VolumeRow>> {
  return readPage(visibleTo(actor, db.selectFrom("volumes").selectAll()), paging);
}

export function mountsOf(db: Db, volumeId: string) {
  return db.selectFrom("mounts").select(["sandboxId", "readOnly"]).where("volumeId", "=", volumeId).execute();
}

export async function writerOf(db: Db, volumeId: string): Promise<string | undefined> {
  return (await mountsOf(db, volumeId)).find(({ readOnly }) => !readOnly)?.sandboxId;
}

/** Its disk may be smaller than this, until a sandbox next writes to it. */
export async function recordSize(tx: Tx, id: string, sizeGiB: number): Promise<void> {
  const least = (await findVolume(tx, ADMIN, id)).sizeGiB;
  if (sizeGiB < least)
    throw new TorporError("invalid_request", `\`sizeGiB\` must be at least ${least}: a volume cannot shrink.`);
  await tx.updateTable("volumes").set({ sizeGiB }).where("id", "=", id).execute();
}

export function inUse(
  volume: VolumeRow,
  { sandboxId, readOnly }: { sandboxId: string; readOnly: number },
): TorporError {
  const how = readOnly ? "reading" : "writing";
  const message = `Volume "${volume.name}" is reserved for ${how} by sandbox ${sandboxId}, until that is deleted.`;
  return new TorporError("conflict", message);
}

interface Parts {
  store: Store;
  engine: Engine;
  disk: DiskSpace;
  clock: Clock;
  /** A folder in the home for files that are being made. */
  scratch: string;
  makeDisk(disk: { sizeGiB: number; output: string }): Promise<void>;
}

export class Volumes {
  readonly #parts: Parts;

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  async create({ accountId }: Actor, { name, sizeGiB }: CreateVolume): Promise<VolumeRow> {
    const { store, engine, disk, clock, scratch, makeDisk } = this.#parts;
    const row = { id: newId("vol"), ...named(name), accountId, sizeGiB, createdAt: clock.now() };
    const output = join(scratch, row.id);
    using pins = engine.states.pin();
    disk.require();
    try {
      await makeDisk({ sizeGiB, output });
      const state = await engine.importDisk(pins, output, "take");
      await store.write(async (tx) => {
        await requireFreeName("volume", name, tx.selectFrom("volumes").where("accountId", "=", accountId));
        await tx.insertInto("volumes").values(row).execute();
        await engine.states.put(tx, { holder: row.id, accountId }, state);
        await admitBytes(tx, accountId);
      });
      return row;
    } finally {
      await rm(output, { force: true });
    }
  }

  async delete(actor: Actor, reference: string): Promise<void> {
    const { store, engine } = this.#parts;
    await store.write(async (tx) => {
      const volume = await findVolume(tx, actor, reference);
      const [mount] = await mountsOf(tx, volume.id);
      if (mount) throw inUse(volume, mount);
      await tx.deleteFrom("volumes").where("id", "=", volume.id).execute();
      await engine.states.drop(tx, volume.id);
    });
    await engine.states.collector.collect();
  }

  async present({ id, name, accountId, sizeGiB, createdAt }: VolumeRow): Promise<Volume> {
    const { store, engine } = this.#parts;
    const state = await engine.states.peek(id);
    const mounts = (await mountsOf(store.db, id)).map((mount) => ({ ...mount, readOnly: mount.readOnly === 1 }));
    return {
      id,
      name,
      accountId,
      sizeGiB,
      storedBytes: state ? ownBytes(state) : 0,
      mounts,
      createdAt: toTimestamp(createdAt),
    };
  }
}
