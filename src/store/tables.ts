/** The database's rows. Times are milliseconds since 1970, and booleans are 0 or 1. */

import type { Generated } from "kysely";
import type { Limits } from "../schema/accounts.ts";
import type { Build } from "../schema/builds.ts";
import type { CommandLine } from "../schema/commands.ts";
import type { Event } from "../schema/events.ts";
import type { EgressPolicy } from "../schema/network.ts";
import type { Node } from "../schema/nodes.ts";
import type { Sandbox } from "../schema/sandboxes.ts";
import type { Checkpoint, Image, Snapshot } from "../schema/saved.ts";

/** A column that holds a `T` as JSON. */
export type Json<T> = string & { readonly holds: T };

export function toJson<T>(value: T): Json<T> {
  return JSON.stringify(value) as Json<T>;
}

export function fromJson<T>(json: Json<T>): T {
  return JSON.parse(json);
}

export function toTimestamp<T extends number | null>(ms: T): T extends null ? null : string;
export function toTimestamp(ms: number | null): string | null {
  return ms === null ? null : new Date(ms).toISOString();
}

export type Bit = 0 | 1;

interface Named {
  id: string;
  name: string | null;
  /** The name in lower case, which is what must be unique. */
  nameKey: string | null;
  createdAt: number;
}

export interface AccountRow extends Named {
  name: string;
  limits: Json<Limits>;
  deleteUnusedAfterSecs: number | null;
}

export interface MountedVolume {
  name: string;
  path: string;
  readOnly: boolean;
  /** Null for a private copy. */
  volumeId: string | null;
}

/** Text that only the vault can read. */
export type Sealed = string & { readonly isSealed: true };

export interface SealedEnv {
  names: string[];
  /** Their JSON. Absent if there are none. */
  values?: Sealed;
}

/** What the daemon does to a sandbox's connections. It names one account's secrets, so it never passes to another. */
export interface Outbound {
  /** For each variable, the name of a secret. */
  secrets?: Record<string, string> | undefined;
  /** The JSON of its `HeaderRules`. */
  headers?: Sealed | undefined;
  /** The JSON of a `ProxyServer`. */
  proxy?: Sealed | undefined;
}

/** What a sandbox hands on to its forks, snapshots and checkpoints. */
export interface Inherited {
  image: string;
  cpuCores: number;
  memoryMiB: number;
  diskGiB: number;
  env: SealedEnv;
  egress: EgressPolicy;
  outbound?: Outbound | undefined;
  start?: CommandLine | null | undefined;
  /** The check that a built image's start command had passed when it was saved. */
  ready?: CommandLine | undefined;
  volumes: MountedVolume[];
}

export interface SandboxRow
  extends Named,
    Pick<Sandbox, "accountId" | "nodeId" | "parentId" | "image" | "cpuCores" | "memoryMiB" | "diskGiB">,
    Pick<Sandbox, "status" | "transition" | "pausedBy" | "terminatedBy" | "errorMessage" | "recoveredFrom">,
    Pick<Sandbox, "autoSuspendSecs" | "onIdle" | "idleWhen" | "timeoutMinutes" | "onTimeout"> {
  /** Counts against limits: it has a VM, or has been admitted to start one. */
  active: Bit;
  /** A pause or resume that was accepted and must still happen if the daemon restarts first. */
  requested: "pause" | "resume" | null;
  vmId: string | null;
  statusSince: number;
  expiresAt: number | null;
  wakeAt: number | null;
  /** When the daemon wakes it of its own accord, while it is suspended. */
  autoWakeAt: number | null;
  /** What its guest was waiting for when it was suspended. */
  sleep: Json<object> | null;
  /** The moment that its stored state holds. Null until it is first saved. */
  savedAt: number | null;
  /** As of when it last stopped running. */
  lastUsedAt: number;
  /** The secret that the tokens for its ports and adapters derive from. */
  secret: string;
  labels: Json<Record<string, string>>;
  env: Json<Inherited["env"]>;
  egress: Json<Inherited["egress"]>;
  outbound: Json<Outbound>;
  start: Json<CommandLine | null>;
  volumes: Json<MountedVolume[]>;
  ports: Json<{ port: number; public: boolean }[]>;
  awakeHolds: Json<{ id: string; until: number }[]>;
  /** For adapters, each under its own key. */
  annotations: Json<Record<string, unknown>>;
}

export interface SavedRow extends Named {
  type: "checkpoint" | "snapshot";
  kind: Checkpoint["kind"] | Snapshot["kind"];
  accountId: string;
  sandboxId: string;
  inherited: Json<Inherited>;
  sizeBytes: number;
  expiresAt: number | null;
  /** For the result of a build's step, a hash of all that led to it. */
  cacheKey: string | null;
}

export interface ImageRow extends Named, Pick<Image, "accountId" | "status" | "progress" | "errorMessage" | "source"> {
  name: string;
  nodeId: string;
  /** Null for an image that was imported or is built in. */
  inherited: Json<Inherited> | null;
  /** Its state has memory, so its sandboxes start with processes running. */
  warm: Bit;
  commands: Json<{ entrypoint?: string[] | undefined; cmd?: string[] | undefined }>;
  /** `*` for every account, or else the ids of some, with spaces between. */
  sharedWith: string;
  sizeBytes: number;
}

export interface BuildRow extends Omit<Build, "createdAt" | "endedAt"> {
  nodeId: string;
  createdAt: number;
  endedAt: number | null;
}

export interface SecretRow extends Named {
  name: string;
  accountId: string;
  value: Sealed;
  /** Empty for one that was made through E2B's API, which goes wherever a header rule names it. */
  hosts: Json<string[]>;
  labels: Json<Record<string, string>>;
  version: number;
  updatedAt: number;
}

export interface WebhookRow {
  id: string;
  accountId: string;
  url: Sealed;
  secret: Sealed;
  types: Json<string[] | null>;
  /** The id of the last event that has been dealt with. */
  cursor: number;
  failures: number;
  /** No node tries it before this, since another is at it or it has just failed. */
  nextAt: number;
  errorMessage: string | null;
  deliveredAt: number | null;
  createdAt: number;
}

export interface VolumeRow extends Named {
  name: string;
  accountId: string;
  sizeGiB: number;
}

/** A stretch of time at constant use and rates. Rates are in billionths of a dollar. */
export interface LedgerRow {
  /** A sandbox, a warm-up that it caused, or a file of a checkpoint or snapshot. */
  subjectId: string;
  accountId: string;
  sandboxId: string;
  kind: "running" | "paused" | "stored";
  cpuCores: number;
  memoryMiB: number;
  diskGiB: number;
  storedBytes: number;
  cpuRate: number;
  memoryRate: number;
  diskRate: number;
  checkpointRate: number;
  startedAt: number;
  endedAt: number | null;
}

export interface EventRow extends Pick<Event, "type" | "accountId" | "sandboxId" | "status" | "cause"> {
  id: Generated<number>;
  detail: Json<Event["detail"]>;
  at: number;
}

export interface NodeRow extends Omit<Node, "running" | "paused" | "seenAt"> {
  /** The fencing number. It rises each time the node starts or is lost, and every write checks it. */
  epoch: number;
  /** These three decide which saved memory can carry on on it. The engine's `Host` describes them. */
  processor: string;
  features: string;
  machineVersions: string;
  maxMemoryMiB: number | null;
  /** How many more VMs its free memory and disk allow. */
  room: number;
  /** By the database's clock. */
  seenAt: number;
}

export interface KeyRow {
  id: string;
  accountId: string;
  hash: string;
  hint: string;
  name: string | null;
  scope: "full" | "read" | "sandbox";
  sandboxId: string | null;
  createdAt: number;
  expiresAt: number | null;
  lastUsedAt: number | null;
}

export interface Tables {
  meta: { key: string; value: string };
  accounts: AccountRow;
  apiKeys: KeyRow;
  sandboxes: SandboxRow;
  /** They outlast a sandbox's record, as its ledger does, so that its usage can still be grouped by them. */
  labels: { sandboxId: string; key: string; value: string };
  /** The JSON of a sandbox's last commands and kernel lines. */
  logs: { sandboxId: string; content: Sealed };
  saved: SavedRow;
  images: ImageRow;
  builds: BuildRow;
  buildLogs: { buildId: string; number: number; text: string; at: number };
  secrets: SecretRow;
  webhooks: WebhookRow;
  volumes: VolumeRow;
  mounts: { volumeId: string; sandboxId: string; readOnly: Bit };
  /** The saved state that each sandbox, snapshot, checkpoint, image, volume or template stands for. */
  states: {
    holder: string;
    manifest: string;
    /** Each of its files is on this node, or else in S3. */
    nodeId: string;
  };
  nodes: NodeRow;
  /** Each upload has a key of its own, so that deleting an old copy can never hit a new one. */
  copies: { key: string; blobId: string; complete: Bit; createdAt: number; unwantedSince: number | null };
  /** What a lost node may still hold of a sandbox that has ended, to be kept if the node returns. */
  salvage: { sandboxId: string; nodeId: string; vmId: string | null; inherited: Json<Inherited> };
  /** Which files each state needs. `owner` is whose `storedBytes` they may count towards. */
  blobRefs: { holder: string; blobId: string; owner: string; accountId: string | null; bytes: number };
  ledger: LedgerRow;
  events: EventRow;
  idempotency: { key: string; nodeId: string; fingerprint: string; response: string | null; createdAt: number };
}
