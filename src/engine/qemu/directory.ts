import { once } from "node:events";
import {
  chmodSync,
  closeSync,
  constants,
  fstatSync,
  linkSync,
  mkdirSync,
  openSync,
  readdirSync,
  readFileSync,
  renameSync,
  rmSync,
  type Stats,
  statSync,
  truncateSync,
} from "node:fs";
import { rm } from "node:fs/promises";
import { connect, type Socket } from "node:net";
import { basename, join } from "node:path";
import { bytesOnDisk } from "../../host/disk.ts";
import { MIB } from "../../schema/units.ts";
import { removeCgroup } from "./cgroup.ts";
import { JAIL } from "./machine.ts";
import { CLUSTER_BYTES } from "./qemu-img.ts";
import { isBlank } from "./top-layer.ts";

const O_PATH = 0o10000000;
const LOG_TAIL_BYTES = 600;
const MAX_LOG_BYTES = MIB;

/** Going through a descriptor follows no symlink, and lifts the limit of 107 bytes on a socket's path. */
export async function connectSocket(path: string): Promise<Socket> {
  const fd = openSync(path, O_PATH | constants.O_NOFOLLOW);
  try {
    if (!fstatSync(fd).isSocket()) throw new Error(`${basename(path)} is not a socket`);
    const socket = connect(`/proc/self/fd/${fd}`);
    await once(socket, "connect");
    // A failure shows as the monitor closing.
    return socket.on("error", () => {});
  } finally {
    closeSync(fd);
  }
}

/**
 * One VM's files. Its jail sees `ro/` and `rw/`, which hold hard links. QEMU could swap a name in `rw/` for a symlink,
 * so the daemon uses each of those files only through a second link that the jail cannot see.
 */
export class VmDirectory {
  readonly path: string;

  constructor(path: string) {
    this.path = path;
  }

  create(): void {
    mkdirSync(this.path, { mode: 0o700 });
    // Under root, QEMU is another user; the parent keeps everyone else out.
    for (const [name, mode] of Object.entries({ ro: 0o755, rw: 0o777 })) {
      mkdirSync(this.file(name));
      chmodSync(this.file(name), mode);
    }
  }

  get id(): string {
    return basename(this.path);
  }

  /** In QEMU's command line. The inode keeps a copy of a home from claiming the original's VMs. */
  get marker(): string {
    return `torpor-${this.id}-${statSync(this.path, { throwIfNoEntry: false })?.ino}`;
  }

  file(name: string): string {
    return join(this.path, name);
  }

  /** Shows an immutable file to QEMU, and returns its path in the jail. */
  share(source: string, name: string): string {
    linkSync(source, join(this.path, "ro", name));
    return `${JAIL.readOnly}/${name}`;
  }

  /** Makes an empty file that QEMU may write. */
  makeWritable(name: string): void {
    closeSync(openSync(this.file(name), "wx"));
    chmodSync(this.file(name), 0o666);
    linkSync(this.file(name), join(this.path, "rw", name));
  }

  /** The file that takes the VM's writes to one of its disks. */
  topLayer(disk: number): string {
    return this.file(`disk${disk}`);
  }

  /** Makes the writable file `kept` the disk's top layer, and takes the disk's earlier files out of the jail. */
  replaceTopLayer(disk: number, kept: string): void {
    renameSync(this.file(kept), this.topLayer(disk));
    for (const folder of ["ro", "rw"]) {
      const old = readdirSync(this.file(folder)).filter(
        (name) => name.startsWith(`disk${disk}`) && !name.startsWith(kept),
      );
      for (const name of old) rmSync(join(this.path, folder, name), { force: true });
    }
  }

  hasWritten(disk: number): boolean {
    const top = this.topLayer(disk);
    // Unlike `existsSync`, this throws if the file is there and cannot be reached.
    return statSync(top, { throwIfNoEntry: false }) !== undefined && !isBlank(top);
  }

  /** What the VM has written to its disks since they were attached. */
  writtenBytes(): number {
    const written = this.#topLayers().filter((_, disk) => this.hasWritten(disk));
    return written.reduce((sum, stat) => sum + bytesOnDisk(stat, CLUSTER_BYTES), 0);
  }

  /** When it last wrote to a disk. Unlike a count of blocks, this changes with every write on every file system. */
  writtenAt(): number {
    return Math.max(0, ...this.#topLayers().map(({ mtimeMs }) => mtimeMs));
  }

  /** Whether one of its top layers is the same file as one of these. */
  hasSavedTop(paths: readonly string[]): boolean {
    const saved = paths.map((path) => statSync(path, { throwIfNoEntry: false })?.ino);
    return this.#topLayers().some(({ ino }) => saved.includes(ino));
  }

  #topLayers(disk = 0): Stats[] {
    const stat = statSync(this.topLayer(disk), { throwIfNoEntry: false });
    return stat ? [stat, ...this.#topLayers(disk + 1)] : [];
  }

  connect(name: string): Promise<Socket> {
    return connectSocket(join(this.path, "rw", name));
  }

  /** A guest that misuses its devices can make QEMU complain without end. */
  boundLog(): void {
    const log = this.file("log");
    if ((statSync(log, { throwIfNoEntry: false })?.size ?? 0) > MAX_LOG_BYTES) truncateSync(log);
  }

  /** QEMU's last words, without the line that every start prints. */
  logTail(): string {
    try {
      const log = this.file("log");
      if (statSync(log).size > 2 ** 24) return "";
      return readFileSync(log)
        .subarray(-LOG_TAIL_BYTES)
        .toString()
        .replace(/.*waiting for connection.*/, "")
        .trim();
    } catch {
      return "";
    }
  }

  async remove(): Promise<void> {
    await removeCgroup(this.id);
    await rm(this.path, { recursive: true, force: true, maxRetries: 3 });
  }
}
