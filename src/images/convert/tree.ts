/** An image's files, unpacked in a workspace. Owners and devices are recorded by fakeroot, so no step needs root. */

import { mkdir } from "node:fs/promises";
import { join, resolve } from "node:path";
import { runJailed, type Workspace } from "./jail.ts";

export const TREE = "rootfs";
export const BLOCK_BYTES = 4096;

const OWNERS = "owners.fakeroot";

/** Goes before a command that changes owners in the tree; there is one such command for each tree. */
export const RECORDING_OWNERS = ["fakeroot", "--unknown-is-real", "-s", OWNERS, "--"];
/** Goes before a command that must see those owners. */
export const WITH_OWNERS = ["fakeroot", "--unknown-is-real", "-i", OWNERS, "--"];

export interface TreeSize {
  /** Whole blocks, with holes counted as data and a hard-linked file counted once. */
  bytes: number;
  inodes: number;
}

/** tar finds the compression by itself. */
export async function unpackTar(workspace: Workspace, archive: string): Promise<void> {
  await mkdir(join(workspace.dir, TREE));
  const keep = [
    "--same-owner",
    "--numeric-owner",
    "--same-permissions",
    "--xattrs",
    "--xattrs-include=security.capability",
  ];
  await runJailed(
    workspace,
    [...RECORDING_OWNERS, "tar", "--extract", "--file=/archive", `--directory=${TREE}`, ...keep],
    {
      grants: ["--ro-bind", resolve(archive), "/archive"],
    },
  );
}

export async function measureTree(workspace: Workspace): Promise<TreeSize> {
  const sizes = new Map<string, number>();
  await runJailed(workspace, ["find", TREE, "-printf", "%i %s\\n"], {
    onOutput: (line) => {
      const [inode = "", size] = line.split(" ");
      sizes.set(inode, Math.ceil(Number(size) / BLOCK_BYTES) * BLOCK_BYTES);
    },
  });
  return { bytes: [...sizes.values()].reduce((sum, size) => sum + size, 0), inodes: sizes.size };
}
