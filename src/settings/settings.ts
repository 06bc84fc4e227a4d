/** The daemon's settings. Each is a `TORPOR_` variable and a flag of `torpor serve`. */

import { isIP } from "node:net";
import { homedir } from "node:os";
import { resolve } from "node:path";
import { defaultCacheDir, defaultHome } from "../host/paths.ts";
import { messageOf } from "../schema/errors.ts";
import { MIB, parseDuration, parseSize } from "../schema/units.ts";
import { parseServer } from "./resolver-address.ts";

function oneOf<const T extends string>(...values: T[]): (text: string) => T {
  return (text) => {
    const value = values.find((known) => known === text.toLowerCase());
    if (value === undefined) throw new Error(`"${text}" is not one of ${values.join(", ")}.`);
    return value;
  };
}

function matching(pattern: RegExp, what: string): (text: string) => string {
  return (text) => {
    if (!pattern.test(text)) throw new Error(`it must be ${what}.`);
    return text;
  };
}

function path(text: string): string {
  return resolve(text.replace(/^~(?=\/|$)/, homedir()));
}

function port(text: string): number {
  if (!/^\d{1,5}$/.test(text) || Number(text) > 65535) throw new Error(`"${text}" is not a port from 0 to 65535.`);
  return Number(text);
}

function yesOrNo(text: string): boolean {
  return ["1", "true", "yes", "on"].includes(oneOf("true", "false", "yes", "no", "on", "off", "1", "0")(text));
}

function mebibytes(text: string): number {
  return Math.round(parseSize(text, MIB) / MIB);
}

/** In billionths of a dollar, read digit by digit so that nothing is rounded. */
function dollars(text: string): number {
  const [, whole, fraction = ""] = /^\$?(?=\.?\d)(\d{0,6})(?:\.(\d{0,9}))?$/.exec(text) ?? [];
  if (whole === undefined)
    throw new Error(`"${text}" is not an amount of dollars such as 0.02, with at most 9 decimals.`);
  return Number(whole + fraction.padEnd(9, "0"));
}

function cidrs(text: string): string[] {
  return text
    .split(/[\s,]+/)
    .filter(Boolean)
    .map((cidr) => {
      const [, address = "", bits] = /^([^/]+)(?:\/(\d{1,3}))?$/.exec(cidr) ?? [];
      const most = isIP(address) === 4 ? 32 : 128;
      if (!isIP(address) || Number(bits) > most) throw new Error(`"${cidr}" is not an address or CIDR.`);
      return `${address}/${bits ?? most}`;
    });
}

function url(...schemes: string[]): (text: string) => string {
  return (text) => {
    // The value may hold a password, so it is not repeated.
    if (!URL.canParse(text) || !schemes.includes(new URL(text).protocol.slice(0, -1))) {
      throw new Error(`it must be a URL that starts with ${schemes.map((scheme) => `${scheme}://`).join(" or ")}.`);
    }
    return text.replace(/\/+$/, "");
  };
}

function resolvers(text: string): string[] {
  return text.split(/[\s,]+/).filter((each) => each && parseServer(each));
}

function portBase(text: string): string {
  const base = url("http", "https")(text);
  if (isIP(new URL(base).hostname.replace(/^\[|\]$/g, "")))
    throw new Error("it must have a host name, since each port gets a name under it.");
  return base;
}

function lease(text: string): number {
  if (parseDuration(text) < 5) throw new Error("it must be at least 5 seconds.");
  return parseDuration(text);
}

interface Setting<T> {
  help: string;
  parse(text: string): T;
  fallback: string | undefined;
}

function setting<T>(help: string, parse: (text: string) => T, fallback: string): Setting<T> {
  return { help, parse, fallback };
}

function optional<T>(help: string, parse: (text: string) => T): Setting<T | undefined> {
  return { help, parse, fallback: undefined };
}

const ADDRESS = /^[\w.:%-]+$/;

export const SETTINGS = {
  home: setting("where all state is kept", path, defaultHome()),
  cacheDir: setting("where set-up keeps what it built", path, defaultCacheDir()),
  host: setting("the address to listen on", matching(ADDRESS, "an address or host name"), "127.0.0.1"),
  port: setting("the port to listen on; 0 picks a free one", port, "7466"),
  apiKey: optional(
    "the admin key; made at first start unless given",
    matching(/^[\x21-\x7e]{1,512}$/, "printable, with no spaces"),
  ),
  tlsCert: optional("a PEM file with a certificate and its chain, to serve HTTPS too; renewals are picked up", path),
  tlsKey: optional("a PEM file with that certificate's key", path),
  tlsHost: optional("the address for HTTPS; every address unless given", matching(ADDRESS, "an address or host name")),
  tlsPort: setting("the port for HTTPS", port, "443"),
  secretKey: optional(
    "what secrets and variables are encrypted with; the home's secret-key file unless given, and required in a cluster",
    matching(/^.{16,512}$/, "from 16 to 512 characters"),
  ),
  accel: setting("kvm, tcg (software emulation) or auto", oneOf("auto", "kvm", "tcg"), "auto"),
  cpuModel: setting(
    "the guests' processor under KVM: host, or a model of QEMU's that all of a cluster's nodes can run",
    matching(/^[A-Za-z][\w.-]{0,63}$/, "host, or one model's name such as Skylake-Server-v5"),
    "host",
  ),
  autoSuspendTimeoutSecs: setting("idle time before a suspend; 0 is never", parseDuration, "300"),
  onIdle: setting("what an idle sandbox does by default: suspend or retire", oneOf("suspend", "retire"), "suspend"),
  idleWhen: setting(
    "when a sandbox is idle by default: quiet, or unused even if it works",
    oneOf("quiet", "unused"),
    "quiet",
  ),
  idleTimeoutSecs: setting("idle time before a running sandbox is destroyed; 0 is never", parseDuration, "0"),
  suspendOnStop: setting(
    "suspend running sandboxes when the daemon stops; false leaves them running for the next one",
    yesOrNo,
    "true",
  ),
  warmCacheMib: optional(
    "memory for keeping paused sandboxes' VMs, stopped; an eighth of all unless given, 0 is off",
    mebibytes,
  ),
  shrinkAfterSecs: setting(
    "how long after leaving the warm cache a paused sandbox is made small; 0 is never",
    parseDuration,
    "30",
  ),
  maxMemoryMib: optional("the most that the sizes of this node's running sandboxes may add up to", mebibytes),
  minFreeMemoryMib: setting("memory to leave available on this node", mebibytes, "256"),
  minFreeDiskMib: setting("disk to leave free, beyond what saving the running sandboxes needs", mebibytes, "256"),
  egressAllowPrivate: setting("CIDRs of the host's own or private addresses that guests may reach", cidrs, ""),
  egressProxy: optional(
    "an HTTP or SOCKS5 proxy for all guests' connections, as a URL",
    url("http", "https", "socks5", "socks5h"),
  ),
  dnsServers: optional("resolvers for guests' lookups, as address[:port]; the host's unless given", resolvers),
  portUrl: optional("the base of port URLs; http://localhost:PORT unless given", portBase),
  rateCpu: setting("dollars per vCPU-hour", dollars, "0.02"),
  rateMemory: setting("dollars per GiB-hour of memory", dollars, "0.0125"),
  rateDisk: setting("dollars per GiB-hour of disk", dollars, "0.0002"),
  rateCheckpoint: setting("dollars per GiB-month (730 hours) of checkpoints and snapshots", dollars, "0.10"),
  databaseUrl: optional("PostgreSQL, which makes this daemon a node of a cluster", url("postgres", "postgresql")),
  s3Url: optional(
    "http(s)://endpoint/bucket, for copies of saved state; uses the AWS_* variables",
    url("http", "https"),
  ),
  nodeUrl: optional("this node's address for its peers", url("http", "https")),
  leaseSecs: setting("how long a node may be out of touch before it counts as lost", lease, "25"),
  evictAfterSecs: setting(
    "how long a file that is also in S3 stays on this node unused; 0 is for ever",
    parseDuration,
    "7d",
  ),
  logLevel: setting("error, warn, info or debug", oneOf("silent", "error", "warn", "info", "debug"), "info"),
};

export type Settings = { [K in keyof typeof SETTINGS]: ReturnType<(typeof SETTINGS)[K]["parse"]> };

export function variableOf(key: string): string {
  return `TORPOR_${key.replace(/[A-Z]/g, "_$&").toUpperCase()}`;
}

export function flagOf(key: string): string {
  return `--${key.replace(/[A-Z]/g, "-$&").toLowerCase()}`;
}

type Given = Partial<Record<string, string>>;

/** A flag wins over a variable, and an empty value counts as not given. */
export function readSetting<K extends keyof Settings>(key: K, env: Given, flags: Given = {}): Settings[K] {
  const { parse, fallback } = SETTINGS[key];
  const text = flags[key]?.trim() || env[variableOf(key)]?.trim() || fallback;
  try {
    return (text === undefined ? undefined : parse(text)) as Settings[K];
  } catch (error) {
    throw new Error(`${variableOf(key)} (${flagOf(key)}): ${messageOf(error)}`);
  }
}

export function readSettings(env: Given, flags: Given = {}): Settings {
  const keys = Object.keys(SETTINGS) as (keyof Settings)[];
  const settings = Object.fromEntries(keys.map((key) => [key, readSetting(key, env, flags)])) as Settings;
  const { idleTimeoutSecs, autoSuspendTimeoutSecs } = settings;
  if (idleTimeoutSecs > 0 && idleTimeoutSecs <= autoSuspendTimeoutSecs) {
    throw new Error(
      `TORPOR_IDLE_TIMEOUT_SECS (${idleTimeoutSecs}) must be longer than TORPOR_AUTO_SUSPEND_TIMEOUT_SECS ` +
        `(${autoSuspendTimeoutSecs}), or idle sandboxes would be destroyed before they could be suspended.`,
    );
  }
  if (Boolean(settings.tlsCert) !== Boolean(settings.tlsKey))
    throw new Error("TORPOR_TLS_CERT and TORPOR_TLS_KEY must be given together.");
  if (settings.s3Url && new URL(settings.s3Url).pathname === "/")
    throw new Error("TORPOR_S3_URL must end in a bucket's name.");
  if (settings.databaseUrl && !settings.nodeUrl) {
    throw new Error("TORPOR_DATABASE_URL needs TORPOR_NODE_URL, the address at which the other nodes reach this one.");
  }
  // A new node must be able to take over from nodes that are all gone, so a cluster cannot use a key from their homes.
  if (settings.databaseUrl && !settings.secretKey) {
    throw new Error(
      "TORPOR_DATABASE_URL needs TORPOR_SECRET_KEY, which encrypts the database's secrets and variables. " +
        "Make one with `openssl rand -hex 32`, give every node the same, and keep a copy.",
    );
  }
  return settings;
}
