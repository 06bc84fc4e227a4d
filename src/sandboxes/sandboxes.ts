import { EventEmitter } from "node:events";
import type { Actor } from "../accounts/actor.ts";
import { requireSecrets } from "../accounts/secrets.ts";
import { Queues } from "../async/queues.ts";
import type { Ledger } from "../billing/ledger.ts";
import type { Vm } from "../engine/engine.ts";
import type { SavedState, StatePins } from "../engine/state.ts";
import type { Events } from "../events/events.ts";
import type { Guest } from "../guest/guest.ts";
import type { Memory } from "../host/memory.ts";
import { addressRule } from "../network/addresses.ts";
import { permittedAddresses } from "../network/checked-connect.ts";
import { Env, Labels } from "../schema/basics.ts";
import { messageOf, TorporError } from "../schema/errors.ts";
import type { ChangeSandbox } from "../schema/resize.ts";
import type { Fork, Sandbox as SandboxRecord } from "../schema/sandboxes.ts";
import type { TakeSaved } from "../schema/saved.ts";
import type { ImportQuery, SavedRunning } from "../schema/travel.ts";
import type { Settings } from "../settings/settings.ts";
import type { NewSaved } from "../snapshots/snapshots.ts";
import { findSaved, inheritedFrom, type SavedType } from "../snapshots/snapshots.ts";
import type { Tx } from "../store/store.ts";
import { fromJson, type SandboxRow, type SavedRow } from "../store/tables.ts";
import { type CreateOptions, type Creation, create, newRow } from "./create.ts";
import { expectCopies } from "./expect-copies.ts";
import { findSandbox } from "./find.ts";
import { Monitor } from "./idle/monitor.ts";
import { suspendUnlessUsed } from "./idle/suspend.ts";
import type { Locked, Presence, Uses } from "./locked.ts";
import { abandonNode, handOver } from "./moves.ts";
import type { Origin } from "./origins.ts";
import { copyOf, findOrigin } from "./origins.ts";
import type { OutboundChanges } from "./outbound.ts";
import { type PauseOptions, pause } from "./pause.ts";
import { present } from "./present.ts";
import { provision } from "./provision.ts";
import { Records } from "./records.ts";
import { requestPause, requestResume } from "./requests.ts";
import { growVolume, resize } from "./resize.ts";
import { type ResumeOptions, resume } from "./resume.ts";
import { rollback } from "./rollback.ts";
import { Room } from "./room.ts";
import { Sandbox, type SandboxParts } from "./sandbox.ts";
import { Shrinker } from "./shrink.ts";
import { currentState, takeSaved } from "./snapshot.ts";
import { requireStatus } from "./status.ts";
import { Supervisor } from "./supervisor.ts";
import { exportOf, receive, settingsOf } from "./travel.ts";
import type { Update } from "./update.ts";
import { changeSettings, columnsOf, merged, requireFreeSandboxName } from "./update.ts";

export interface SandboxesOptions extends Omit<Uses, "room"> {
  nodeId: string;
  settings: Settings;
  events: Events;
  ledger: Ledger;
  memory(): Memory;
  stopping: AbortSignal;
}

/** Resolves once the file has been read, or is no longer wanted. */
export type Send = (file: AsyncIterable<Uint8Array>) => Promise<void>;

interface Signals {
  /** A sandbox has a new VM. */
  vm: [sandbox: Sandbox, vm: Vm];
  /** A sandbox has a new session. It lasts through suspends, until `guest.channel.ended`. */
  session: [sandbox: Sandbox, guest: Guest];
}

/** This node's sandboxes. Every adapter calls the same operations, here and on each `Sandbox`. */
export class Sandboxes extends EventEmitter<Signals> {
  readonly room: Room;
  readonly supervisor: Supervisor;
  readonly shrinker: Shrinker;
  readonly #parts: SandboxParts & SandboxesOptions;
  /** Each id has one object for as long as anything refers to it, so a sleeping sandbox costs no memory. */
  readonly #known = new Map<string, WeakRef<Sandbox>>();
  readonly #unused = new FinalizationRegistry<string>((id) => this.#known.get(id)?.deref() || this.#known.delete(id));
  readonly #withSession = new Set<Sandbox>();
  readonly #monitors = new Map<Sandbox, Monitor>();

  constructor(options: SandboxesOptions) {
    super();
    const running = (): Monitor[] => [...this.#monitors.values()];
    this.room = new Room({ ...options, running, suspendIdle: (monitor) => suspendUnlessUsed(this.#parts, monitor) });
    const records = new Records({ ...options, states: options.engine.states });
    const onPresence = (sandbox: Sandbox, before: Presence): void => this.#track(sandbox, before);
    this.#parts = { ...options, room: this.room, records, locks: new Queues(), onPresence };
    this.shrinker = new Shrinker({ ...options, sandbox: (id) => this.get(id) });
    this.supervisor = new Supervisor({ ...options, room: this.room, records, running, sandbox: (id) => this.get(id) });
  }

  /** The row of the sandbox with this id or name, if the actor may see it. */
  find(actor: Actor, reference: string): Promise<SandboxRow> {
    return findSandbox(this.#parts.store.db, actor, reference);
  }

  /** Whether it exists shows when it is used. */
  get(id: string): Sandbox {
    let sandbox = this.#known.get(id)?.deref();
    if (!sandbox) {
      sandbox = new Sandbox(this.#parts, id);
      this.#known.set(id, new WeakRef(sandbox));
      this.#unused.register(sandbox, id);
    }
    return sandbox;
  }

  /** The sandbox, if it has a VM on this node. Its row is then current. */
  ifRunning(id: string): Sandbox | undefined {
    const sandbox = this.#known.get(id)?.deref();
    return sandbox?.vm && sandbox;
  }

  running(): Sandbox[] {
    return [...this.#monitors.keys()];
  }

  /** `from` gives what it starts from, if that is not what the request names. */
  async create(actor: Actor, request: CreateOptions, from?: (pins: StatePins) => Promise<Origin>): Promise<SandboxRow> {
    using pins = this.#parts.engine.states.pin();
    await this.#checkOutbound(actor.accountId, request);
    const origin = await (from ? from(pins) : findOrigin(this.#parts, pins, actor, request));
    const [row] = await this.#createMany(pins, actor.accountId, 1, { origin, request, cause: "user" });
    return row as SandboxRow;
  }

  /** Forks get the source's settings, but not its name, ports, holds or timeout. */
  async fork(id: string, { count, ...overrides }: Pick<Fork, "count"> & CreateOptions): Promise<SandboxRow[]> {
    using pins = this.#parts.engine.states.pin();
    const { row, state } = await this.get(id).lock(async (source) => {
      // A fork that will be refused must not stop the source first.
      await this.room.check({ ...requireStatus(source.row, "RUNNING", "PAUSED"), count });
      return { ...(await currentState(this.#parts, pins, source, "all")), row: source.row };
    });
    const request = {
      ...settingsOf(row),
      ...overrides,
      labels: merged(Labels, "labels", fromJson(row.labels), overrides.labels),
    };
    const origin = copyOf(this.#parts, pins, id, inheritedFrom(row), state);
    return await this.#createMany(pins, row.accountId, count, { origin, request, cause: "fork" });
  }

  /** Resolves once the copy is durable. The sandbox stays locked until it runs again, so later calls wait for that. */
  takeSaved(id: string, type: SavedType, options: TakeSaved & Partial<NewSaved>): Promise<SavedRow> {
    return new Promise((resolve, reject) => {
      this.get(id)
        .lock((sandbox) => takeSaved(this.#parts, sandbox, type, options, resolve))
        .catch(reject);
    });
  }

  /** Its state as of now, pinned, and its row. A running sandbox carries on. */
  currentState(pins: StatePins, id: string): Promise<{ state: SavedState; row: SandboxRow }> {
    return this.get(id).lock(async (sandbox) => ({
      ...(await currentState(this.#parts, pins, sandbox, "all")),
      row: sandbox.row,
    }));
  }

  /** Hands `send` the sandbox as one file. A running one carries on. */
  async export(id: string, send: Send): Promise<void> {
    using pins = this.#parts.engine.states.pin();
    const { state, row } = await this.currentState(pins, id);
    await send(await exportOf(this.#parts, state, inheritedFrom(row), settingsOf(row)));
  }

  async exportSnapshot(actor: Actor, reference: string, send: Send): Promise<void> {
    using pins = this.#parts.engine.states.pin();
    const { id, inherited } = await findSaved(this.#parts.store.db, actor, "snapshot", reference);
    await send(await exportOf(this.#parts, await pins.require(id), fromJson(inherited)));
  }

  /** Makes a new, running sandbox of an export. */
  async import(
    { accountId }: Actor,
    file: AsyncIterable<Buffer>,
    { name, filesOnly }: ImportQuery,
  ): Promise<SandboxRow> {
    using pins = this.#parts.engine.states.pin();
    await requireFreeSandboxName(this.#parts.store.db, { id: "", name: name ?? null, accountId });
    const { origin, settings } = await receive(this.#parts, pins, accountId, file, filesOnly ? "files" : "all");
    const [row] = await this.#createMany(pins, accountId, 1, { origin, request: { ...settings, name }, cause: "user" });
    return row as SandboxRow;
  }

  /** Brings the stored state of each running sandbox up to date, one at a time, as a backup needs. They carry on. */
  async saveRunning(): Promise<SavedRunning> {
    const failed: SavedRunning["failed"] = [];
    for (const sandbox of this.running()) {
      using pins = this.#parts.engine.states.pin();
      await this.currentState(pins, sandbox.id).catch(
        (error: unknown) => sandbox.vm && failed.push({ sandboxId: sandbox.id, message: messageOf(error) }),
      );
    }
    return { failed };
  }

  rollback(actor: Actor, id: string, snapshot: string): Promise<SandboxRow> {
    const find = (): Promise<SavedRow> => findSaved(this.#parts.store.db, actor, "snapshot", snapshot);
    return this.get(id).lock(async (sandbox) => rollback(this.#parts, sandbox, await find()));
  }

  update(id: string, update: (row: SandboxRow) => Update): Promise<SandboxRow> {
    return changeSettings(this.get(id), (row) => columnsOf(this.#parts, row, update(row)));
  }

  /** Changes its sizes, if any are given, and then its other settings. */
  async change(
    { id, accountId }: SandboxRow,
    { cpuCores, memoryMiB, diskGiB, restart, mergeEnv, ...given }: Omit<ChangeSandbox, keyof Update> & Update,
  ): Promise<SandboxRow> {
    const [parts, sandbox] = [this.#parts, this.get(id)];
    const settings = (row: SandboxRow): Update =>
      mergeEnv
        ? { ...given, env: merged(Env, "mergeEnv", given.env ?? parts.vault.openEnv(fromJson(row.env)), mergeEnv) }
        : given;
    const checkAndResize = async (locked: Locked): Promise<unknown> => {
      // A restart cannot be undone, so whatever can refuse the settings comes first.
      await requireFreeSandboxName(parts.store.db, {
        ...locked.row,
        ...columnsOf(parts, locked.row, settings(locked.row)),
      });
      return resize(parts, locked, { cpuCores, memoryMiB, diskGiB, restart });
    };
    await this.#checkOutbound(accountId, given);
    if (cpuCores || memoryMiB || diskGiB) await sandbox.lock(checkAndResize);
    const row = await this.update(id, settings);
    if (given.secrets ?? given.headers) {
      // One that is not running is seen to when it next starts.
      await sandbox.lock(
        async ({ presence, row }) =>
          presence.is === "running" && provision(parts, presence.guest, row, { afresh: false }),
      );
    }
    return row;
  }

  growVolume(volumeId: string, sizeGiB: number): Promise<void> {
    return growVolume(this.#parts, (id) => this.get(id), volumeId, sizeGiB);
  }

  /** Answers once the pause is accepted, and carries it out afterwards. */
  requestPause(row: SandboxRow): Promise<SandboxRow> {
    return requestPause(this.#parts, this.get(row.id), row);
  }

  requestResume(row: SandboxRow, from: ResumeOptions["from"]): Promise<SandboxRow> {
    return requestResume(this.#parts, this.get(row.id), row, from);
  }

  /** For a caller that must decide and act in one step, and so holds the lock itself. */
  pauseLocked(sandbox: Locked, options: PauseOptions): Promise<SandboxRow> {
    return pause(this.#parts, sandbox, options);
  }

  resumeLocked(sandbox: Locked, options: ResumeOptions): Promise<SandboxRow> {
    return resume(this.#parts, sandbox, options);
  }

  present(rows: SandboxRow[]): Promise<SandboxRecord[]> {
    return present(this.#parts, rows, (id) => this.ifRunning(id));
  }

  async presentOne(row: SandboxRow): Promise<SandboxRecord> {
    return (await this.present([row]))[0] as SandboxRecord;
  }

  handOver(row: SandboxRow, nodeId: string): Promise<string> {
    return handOver(this.#parts, row, nodeId);
  }

  abandonNode(tx: Tx, pins: StatePins, nodeId: string): Promise<void> {
    return abandonNode(this.#parts, tx, pins, nodeId);
  }

  /** Makes the first create from an image as quick as any other. `sandboxId` pays if that runs an account's code. */
  async expectCreates(actor: Actor, image: string, sandboxId = ""): Promise<void> {
    using pins = this.#parts.engine.states.pin();
    const origin = await findOrigin(this.#parts, pins, actor, { image });
    expectCopies(this.#parts, await origin.prepare(), origin, { accountId: actor.accountId, sandboxId });
  }

  /** Resolves once no operation is under way. */
  idle(): Promise<void> {
    return this.#parts.locks.drain();
  }

  /** Finishes what is under way, and leaves running VMs for the next daemon. */
  async close(): Promise<void> {
    await this.shrinker.close();
    await this.idle();
    for (const sandbox of this.#withSession)
      sandbox.disconnect(new TorporError("unavailable", "The daemon is stopping."));
  }

  async #checkOutbound(accountId: string, { secrets = {}, proxy }: OutboundChanges): Promise<void> {
    const { store, settings } = this.#parts;
    await requireSecrets(store.db, accountId, Object.values(secrets));
    if (!proxy) return;
    await permittedAddresses(
      new URL(typeof proxy === "string" ? proxy : proxy.url),
      addressRule(settings.egressAllowPrivate),
    );
  }

  #createMany(pins: StatePins, accountId: string, count: number, creation: Creation): Promise<SandboxRow[]> {
    const rows = Array.from({ length: count }, () => newRow(this.#parts, accountId, creation.origin, creation.request));
    const fresh = rows.map((row): [Sandbox, SandboxRow] => [this.get(row.id), row]);
    return Sandbox.lockNew(this.#parts, fresh, (all) => create(this.#parts, pins, all, creation));
  }

  #track(sandbox: Sandbox, before: Presence): void {
    const { vm, guest } = sandbox;
    if (guest) this.#withSession.add(sandbox);
    else this.#withSession.delete(sandbox);
    if (!vm) this.#monitors.delete(sandbox);
    else if (vm !== this.#monitors.get(sandbox)?.vm) {
      this.#monitors.set(sandbox, new Monitor(sandbox, vm, this.#parts.clock));
      this.emit("vm", sandbox, vm);
    }
    if (guest && (before.is === "stored" || before.guest !== guest)) this.emit("session", sandbox, guest);
  }
}
