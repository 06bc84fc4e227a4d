/** What a new sandbox starts from: an image, a checkpoint, a snapshot or another sandbox. */
import { isDeepStrictEqual } from "node:util";
import type { Actor } from "../accounts/actor.ts";
import { DEFAULT_SIZE } from "../engine/engine.ts";
import { diskGiBOf, type Runnable, rootDiskOf, type SavedState, type StatePins } from "../engine/state.ts";
import { BASE, findImage, requireReady } from "../images/images.ts";
import type { CommandLine } from "../schema/commands.ts";
import { TorporError } from "../schema/errors.ts";
import type { CreateSandbox, UpdateSandbox } from "../schema/sandboxes.ts";
import { findSaved } from "../snapshots/snapshots.ts";
import { fromJson, type Inherited } from "../store/tables.ts";
import { NO_ENV } from "../store/vault.ts";
import type { Uses } from "./locked.ts";
import { runnable } from "./resume.ts";

const USUAL_PROGRAMS = "ls -l / | cat; python3 -V; python3 -c 'import json'; git --version; sh -c env";

type Request = Omit<CreateSandbox, keyof UpdateSandbox>;

export interface Origin {
  parentId: string | null;
  inherited: Inherited;
  /** Whether processes of another sandbox carry on in it. */
  isCopy: boolean;
  /** Whether its start command is among those. */
  hasStarted: boolean;
  /** What a waiting copy of it may run. It is billed unless the image comes with Torpor. */
  warmUp?: { command: CommandLine; billed: boolean } | undefined;
  /** May have to build a template first. It has a disk for each inherited volume, and room for those asked for. */
  prepare(): Promise<Runnable>;
}

/** A state whose processes carry on, so its hardware cannot change. */
export function copyOf(
  parts: Uses<"engine">,
  pins: StatePins,
  parentId: string,
  inherited: Inherited,
  state: SavedState,
): Origin {
  const prepare = (): Promise<Runnable> => runnable(parts, pins, state, inherited);
  return { parentId, inherited, isCopy: true, hasStarted: true, prepare };
}

/** Files under a fresh kernel. */
export function startingOn(
  { engine }: Uses<"engine">,
  pins: StatePins,
  parentId: string | null,
  inherited: Inherited,
  files: SavedState,
  moreDisks = 0,
): Origin {
  const prepare = (): Promise<Runnable> => engine.withFreshKernel(pins, files, { ...inherited, moreDisks });
  return { parentId, inherited, isCopy: false, hasStarted: false, prepare };
}

/** What the request would change of a machine whose processes carry on. */
function hardwareChange(request: Request, inherited: Inherited): string | undefined {
  const changed = (["cpuCores", "memoryMiB", "diskGiB"] as const).find(
    (key) => (request[key] ?? inherited[key]) !== inherited[key],
  );
  if (changed) return `\`${changed}\` must stay ${inherited[changed]}`;
  return request.volumes?.length ? "`volumes` cannot be added" : undefined;
}

/** `start` is the command that it is to have, which is started beside its other processes if it is a new one. */
function carryingOn(
  parts: Uses<"engine">,
  pins: StatePins,
  parentId: string,
  old: Inherited,
  state: SavedState,
  request: Request,
): Origin {
  const change = hardwareChange(request, old);
  if (change)
    throw new TorporError(
      "invalid_request",
      `${change}, since a snapshot's processes keep their machine. Use a checkpoint instead.`,
    );
  const start = startOf(request, old, state);
  return {
    ...copyOf(parts, pins, parentId, { ...old, start }, state),
    hasStarted: isDeepStrictEqual(start, old.start ?? null),
  };
}

export function startOf(
  { start }: Pick<Request, "start">,
  old: Pick<Inherited, "start">,
  { defaults }: SavedState,
): CommandLine | null {
  if (start !== true) return start === undefined ? (old.start ?? null) : start || null;
  const own = [...(defaults.entrypoint ?? []), ...(defaults.cmd ?? [])];
  if (own.length === 0 && !old.start)
    throw new TorporError(
      "invalid_request",
      "`start` is true, but the image has no `Entrypoint` or `Cmd`. Give a command.",
    );
  return own.length ? own : (old.start ?? null);
}

function resized(request: Request, inherited: Inherited, leastGiB: number): Inherited {
  const { cpuCores = inherited.cpuCores, memoryMiB = inherited.memoryMiB } = request;
  const diskGiB = request.diskGiB ?? Math.max(inherited.diskGiB, leastGiB);
  if (diskGiB < leastGiB)
    throw new TorporError("invalid_request", `\`diskGiB\` must be at least ${leastGiB}: a disk cannot shrink.`);
  return { ...inherited, cpuCores, memoryMiB, diskGiB };
}

async function savedOrigin(
  parts: Uses<"store" | "engine">,
  pins: StatePins,
  actor: Actor,
  request: Request,
  reference: string,
): Promise<Origin> {
  const saved = await findSaved(parts.store.db, actor, request.snapshotId ? "snapshot" : "checkpoint", reference);
  const state = await pins.require(saved.id);
  // Another account's names for its secrets must not come to mean the admin's.
  const old = { ...fromJson(saved.inherited), ...(saved.accountId !== actor.accountId && { outbound: undefined }) };
  if (saved.type === "snapshot") return carryingOn(parts, pins, saved.id, old, state, request);
  const inherited = { ...resized(request, old, old.diskGiB), start: startOf(request, old, state) };
  return startingOn(parts, pins, saved.id, inherited, state, request.volumes?.length);
}

export async function findOrigin(
  parts: Uses<"store" | "engine">,
  pins: StatePins,
  actor: Actor,
  request: Request,
): Promise<Origin> {
  const reference = request.snapshotId ?? request.checkpointId;
  if (reference) return savedOrigin(parts, pins, actor, request, reference);
  const image = requireReady(await findImage(parts.store.db, actor, request.image ?? BASE));
  const state = await pins.require(image.id);
  const old: Inherited = {
    ...DEFAULT_SIZE,
    env: NO_ENV,
    egress: {},
    volumes: [],
    ...(image.inherited && fromJson(image.inherited)),
    image: image.name,
  };
  const start = startOf(request, old, state);
  // An image that has a start command can make its processes again, so it can start from its files on any machine.
  const startsAnew =
    old.start && old.volumes.length === 0 && (hardwareChange(request, old) || !isDeepStrictEqual(start, old.start));
  if (image.warm && !startsAnew) {
    const warmUp = old.ready ? { command: old.ready, billed: true } : undefined;
    return { ...carryingOn(parts, pins, image.id, old, state, request), warmUp };
  }
  const inherited = { ...resized(request, old, diskGiBOf(state)), start };
  const source = { id: image.id, files: rootDiskOf(state), builtIn: image.accountId === null };
  const hardware = { ...inherited, moreDisks: request.volumes?.length ?? 0 };
  const prepare = (): Promise<Runnable> => parts.engine.templateOf(pins, source, hardware);
  const warmUp = source.builtIn ? { command: USUAL_PROGRAMS, billed: false } : undefined;
  return { parentId: null, inherited, isCopy: false, hasStarted: false, warmUp, prepare };
}
