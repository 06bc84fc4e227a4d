/** Naming a snapshot as an image. */
import { type Actor, notFound } from "../accounts/actor.ts";
import { fold, foldedBytes } from "../states/compact.ts";
import { asShared, isLoadable, ownBytes } from "../states/manifest.ts";
import type { ImageRow } from "../store/tables.ts";
import type { Core } from "./core.ts";
import { addImage, newImage, requireFreeImageName } from "./images.ts";
import { admitBytes, diskShortage } from "./limits.ts";
import { findSaved } from "./saved.ts";

export async function warmImage(core: Core, actor: Actor, name: string, reference: string): Promise<ImageRow> {
  const { db } = core.store;
  const snapshot = await findSaved(db, actor, "snapshot", reference);
  const planned = newImage(core, actor.accountId, name, snapshot.id);
  using lease = core.states.lease();
  let state = await lease.read(snapshot.id);
  if (!state) throw notFound("snapshot", reference);
  if (isLoadable(state)) {
    // The snapshot keeps the new memory file whatever happens next, so what can refuse the image comes first.
    const { base } = state.memory;
    await requireFreeImageName(db, planned);
    await admitBytes(core, db, actor.accountId, base.shared ? base.bytes : 0);
    const shortage = diskShortage(core, foldedBytes(state.memory));
    if (shortage) throw shortage;
    // Every sandbox of the image then shares all of its memory.
    state = await fold(core.states, lease, state);
  }
  const ready = { status: "READY", progress: null, heritage: snapshot.heritage, sizeBytes: ownBytes(state) } as const;
  const [image, shared] = [{ ...planned, ...ready }, asShared(state, { counted: true })];
  await core.store.write(async (tx) => {
    await addImage(tx, image);
    await core.states.put(tx, { holder: image.id, accountId: image.accountId }, shared);
    await admitBytes(core, tx, actor.accountId);
  });
  return image;
}
