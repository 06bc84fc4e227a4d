import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { ImageConfig } from "../images/convert/config.ts";
import { DISK_RECIPE, packDisk } from "../images/convert/disk.ts";
import { unpackTar } from "../images/convert/tree.ts";
import { hashFiles, type Piece, type Progress } from "./cache.ts";
import { GUEST_SUITE, mmdebstrap } from "./debian.ts";

export const BASE_CONFIG: ImageConfig = {
  env: { PATH: "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", LANG: "C.UTF-8" },
  user: "user",
  workdir: "",
};

const PACKAGES = [
  "ca-certificates",
  "curl",
  "git",
  "less",
  "mount",
  "ncurses-term",
  "netbase",
  "passwd",
  "procps",
  "python-is-python3",
  "python3",
  "python3-pip",
  "python3-venv",
  "sudo",
];

// Runs inside the image, where Debian's own scripts have already compiled Python's library.
const CUSTOMIZE = `set -e
useradd --create-home --uid 1000 --shell /bin/bash user
printf "%s\\n" "Defaults !fqdn" "user ALL=(ALL:ALL) NOPASSWD: ALL" > /etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
printf "%s\\n" "127.0.0.1 localhost" "::1 localhost ip6-localhost ip6-loopback" > /etc/hosts
printf "%s\\n" "[global]" "break-system-packages = true" > /etc/pip.conf
rm -f /etc/resolv.conf /etc/hostname
touch /etc/resolv.conf /etc/hostname`;

const OPTIONS = [
  "--variant=apt",
  "--format=tar",
  `--include=${PACKAGES.join(",")}`,
  "--dpkgopt=path-exclude=/usr/share/doc/*",
  "--dpkgopt=path-include=/usr/share/doc/*/copyright",
  "--dpkgopt=path-exclude=/usr/share/info/*",
  "--dpkgopt=path-exclude=/usr/share/locale/*",
  "--dpkgopt=path-exclude=/usr/share/man/man*/*",
  `--customize-hook=chroot "$1" sh -c '${CUSTOMIZE}'`,
  // It holds the settings that were taken from the host.
  '--customize-hook=rm "$1/etc/apt/apt.conf.d/99mmdebstrap"',
];

/** The default image: `disk.qcow2`, and its hash in `id`. */
export function baseImagePiece(progress: Progress): Piece {
  return {
    kind: "base",
    title: "the base image",
    inputs: [GUEST_SUITE, OPTIONS, DISK_RECIPE],
    async build(dir, scratch) {
      const [archive, disk] = [join(scratch, "base.tar"), join(dir, "disk.qcow2")];
      await mmdebstrap(OPTIONS, archive, progress);
      progress("  making the disk");
      await unpackTar({ dir: scratch }, archive);
      await packDisk({ dir: scratch }, disk);
      await writeFile(join(dir, "id"), await hashFiles(disk));
    },
  };
}
