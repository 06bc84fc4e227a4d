/** Every disk holds a bare ext4. */

import { dirname, join } from "node:path";
import { writeDiskFile } from "../../engine/disk-file.ts";
import { GIB, MIB } from "../../schema/units.ts";
import { inWorkspace, runJailed, type Workspace } from "./jail.ts";
import { BLOCK_BYTES, measure, type Size } from "./size.ts";
import { TREE, WITH_METADATA } from "./tree.ts";

const RAW = "disk.raw";
const GROUP_BYTES = 128 * MIB;
const BYTES_PER_INODE = 16384;
const MAX_INODES_PER_GROUP = 32768;
const INODE_BYTES = 256;
const JOURNAL_MIB = 32;
const LARGEST_DISK_BYTES = 128 * GIB;

/** Spelled out, so that the host's version of e2fsprogs does not decide what the guest's kernel must support. */
export const DISK_RECIPE = [
  ["-q", "-t", "ext4", "-b", `${BLOCK_BYTES}`, "-I", `${INODE_BYTES}`, "-m", "0", "-J", `size=${JOURNAL_MIB}`],
  ["-O", "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg"],
  ["-O", "sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"],
].flat();

// Without the second, each guest would zero the inode tables again, into its own disk layer.
const EXTENDED = "root_owner=0:0,assume_storage_prezeroed=1";

/** Whole block groups, because each group that a guest adds gets as many inodes as the first. */
export function geometryFor(content: Size): { bytes: number; inodes: number } {
  const inodes = content.files + 1024;
  const needed = (content.bytes + inodes * INODE_BYTES) * 1.04 + (JOURNAL_MIB + 16) * MIB;
  const bytes = Math.ceil(Math.max(needed / GROUP_BYTES, inodes / MAX_INODES_PER_GROUP)) * GROUP_BYTES;
  return { bytes, inodes: Math.max(inodes, bytes / BYTES_PER_INODE) };
}

/** Makes a disk of the workspace's tree, a little larger than its content. A guest grows it online. */
export async function packDisk(workspace: Workspace, output: string, { compressed = false } = {}): Promise<void> {
  const { bytes, inodes } = geometryFor(await measure(workspace, TREE));
  const options = ["-N", `${inodes}`, "-E", `${EXTENDED},resize=${LARGEST_DISK_BYTES / BLOCK_BYTES}`, "-d", TREE];
  await runJailed(workspace, [...WITH_METADATA, "mke2fs", ...DISK_RECIPE, ...options, RAW, `${bytes / 1024}k`]);
  await writeDiskFile(join(workspace.dir, RAW), output, { compressed, signal: workspace.signal });
}

/** Makes a volume's disk, where any user may create files. */
export async function makeEmptyDisk({ sizeGiB, output }: { sizeGiB: number; output: string }): Promise<void> {
  await inWorkspace(dirname(output), async (workspace) => {
    const options = ["-O", "^resize_inode", "-i", `${BYTES_PER_INODE}`, "-E", `${EXTENDED},packed_meta_blocks=1`];
    await runJailed(workspace, ["mke2fs", ...DISK_RECIPE, ...options, RAW, `${Math.round((sizeGiB * GIB) / 1024)}k`]);
    await runJailed(workspace, ["debugfs", "-w", "-R", "set_inode_field / mode 041777", RAW]);
    await writeDiskFile(join(workspace.dir, RAW), output, { signal: workspace.signal });
  });
}
