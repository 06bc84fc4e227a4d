/** An image's files, unpacked in a workspace. fakeroot keeps what only root could set, so no step needs root. */

import { mkdir, readFile, rm, writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { runJailed, type Workspace } from "./jail.ts";

export const TREE = "rootfs";
/** fakeroot's record of owners, modes and devices. */
export const OWNERS = "owners";
/** File capabilities as getfattr lists them. fakeroot's record leaves them out. */
export const CAPABILITIES = "capabilities";

const FAKEROOT = ["fakeroot", "--unknown-is-real"];
/** Goes before the one command that sets the tree's owners. */
export const RECORDING_OWNERS = [...FAKEROOT, "-s", OWNERS, "--"];
/** Goes before a command that must see the tree as its image describes it. */
export const WITH_METADATA = [
  [...FAKEROOT, "-i", OWNERS, "--"],
  ["sh", "-c", `setfattr --no-dereference --restore=${CAPABILITIES} && exec "$@"`, "sh"],
].flat();

export const listAttribute = (name: string): string =>
  `getfattr --recursive --physical --no-dereference --dump --encoding=hex --match='^${name}$' ${TREE}`;
export const SAVE_CAPABILITIES = `${listAttribute("security.capability")} > ${CAPABILITIES}`;

/** Starts an empty tree, in place of any earlier one. */
export async function newTree({ dir }: Workspace): Promise<void> {
  await rm(join(dir, TREE), { recursive: true, force: true });
  await mkdir(join(dir, TREE));
  await Promise.all([OWNERS, CAPABILITIES].map((name) => writeFile(join(dir, name), "")));
}

/** tar finds the compression by itself. */
export async function unpackTar(workspace: Workspace, archive: string): Promise<void> {
  await newTree(workspace);
  const keep = "--same-owner --numeric-owner --same-permissions --xattrs --xattrs-include=security.capability";
  const script = `tar --extract --file=/archive --directory=${TREE} --warning=none ${keep} && ${SAVE_CAPABILITIES}`;
  await runJailed(workspace, [...RECORDING_OWNERS, "sh", "-c", script], {
    grants: ["--ro-bind", resolve(archive), "/archive"],
    writable: [TREE, OWNERS, CAPABILITIES],
  });
  // tar makes a file that has extended attributes by mknod with no type, and fakeroot records it with none.
  const record = join(workspace.dir, OWNERS);
  const asRegular = (_: string, mode: string): string => `mode=10${mode.padStart(4, "0")},`;
  await writeFile(record, (await readFile(record, "utf8")).replace(/mode=([0-7]{1,4}),/g, asRegular));
}
