/** What Torpor needs from the host, and which Debian package has it. */

import { existsSync } from "node:fs";
import { isAbsolute } from "node:path";
import { ARCHES } from "../engine/qemu/arch.ts";
import { hostArch } from "../host/arch.ts";
import { findProgram, run } from "../host/programs.ts";

export interface Requirement {
  /** A program, or the absolute path of a file. */
  name: string;
  packages: string[];
  purpose: "running sandboxes" | "building the guest" | "importing images";
  /** Arguments that make the program print its version. */
  versionArgs?: string[];
  minimum?: string;
  /** Whether it is there, where finding the program is not enough. */
  works?: () => Promise<boolean>;
}

export interface Finding extends Requirement {
  version: string | null;
  /** Null when the requirement is met. */
  problem: string | null;
}

const arch = ARCHES[hostArch()];
const VERSION = ["--version"];

/** Before 8.2, QEMU opens a privately mapped memory file for writing, so one sandbox could alter them all. */
export const QEMU: Requirement = {
  name: arch.qemu,
  packages: [arch.qemuPackage],
  purpose: "running sandboxes",
  versionArgs: VERSION,
  minimum: "8.2",
};

async function linksStatically(): Promise<boolean> {
  return isAbsolute(String(await run("cc", ["-print-file-name=libc.a"])));
}

export const REQUIREMENTS: Requirement[] = [
  QEMU,
  { name: "qemu-img", packages: ["qemu-utils"], purpose: "running sandboxes", versionArgs: VERSION },
  { name: "bwrap", packages: ["bubblewrap"], purpose: "running sandboxes", versionArgs: VERSION, minimum: "0.7" },
  { name: "setpriv", packages: ["util-linux"], purpose: "running sandboxes" },
  { name: "flock", packages: ["util-linux"], purpose: "running sandboxes" },
  { name: "mke2fs", packages: ["e2fsprogs"], purpose: "running sandboxes" },
  { name: "cc", packages: ["gcc", "libc6-dev"], purpose: "building the guest", works: linksStatically },
  { name: "mmdebstrap", packages: ["mmdebstrap"], purpose: "building the guest" },
  { name: "gpg", packages: ["gpg"], purpose: "building the guest" },
  { name: "newuidmap", packages: ["uidmap"], purpose: "building the guest" },
  { name: "depmod", packages: ["kmod"], purpose: "building the guest" },
  { name: "xz", packages: ["xz-utils"], purpose: "building the guest" },
  {
    name: "/usr/share/keyrings/debian-archive-keyring.gpg",
    packages: ["debian-archive-keyring"],
    purpose: "building the guest",
  },
  { name: "fakeroot", packages: ["fakeroot"], purpose: "importing images" },
  { name: "skopeo", packages: ["skopeo"], purpose: "importing images" },
  { name: "umoci", packages: ["umoci"], purpose: "importing images" },
  { name: "getfattr", packages: ["attr"], purpose: "importing images" },
  { name: "zstd", packages: ["zstd"], purpose: "importing images" },
  { name: "bzip2", packages: ["bzip2"], purpose: "importing images" },
  { name: "/etc/ssl/certs/ca-certificates.crt", packages: ["ca-certificates"], purpose: "importing images" },
];

export function isOlder(version: string, minimum: string): boolean {
  return version.localeCompare(minimum, "en", { numeric: true }) < 0;
}

async function inspect(requirement: Requirement): Promise<Finding> {
  const { name, versionArgs, minimum, works } = requirement;
  const found = isAbsolute(name) ? existsSync(name) : findProgram(name) !== undefined;
  if (!found) return { ...requirement, version: null, problem: "not found" };
  if (works && !(await works().catch(() => false))) return { ...requirement, version: null, problem: "incomplete" };
  if (!versionArgs) return { ...requirement, version: null, problem: null };
  const version = /\d+(\.\d+)+/.exec(await run(name, versionArgs).then(String, () => ""))?.[0];
  if (!version) return { ...requirement, version: null, problem: "does not run" };
  return { ...requirement, version, problem: minimum && isOlder(version, minimum) ? `older than ${minimum}` : null };
}

export function inspectSystem(): Promise<Finding[]> {
  return Promise.all(REQUIREMENTS.map(inspect));
}

export function describeProblem({ name, version, problem, purpose, packages }: Finding): string {
  return `${version ? `${name} ${version}` : name}: ${problem}; needed for ${purpose} (Debian: ${packages.join(", ")})`;
}
