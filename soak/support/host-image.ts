/** A Debian system with systemd and QEMU, for an emulated machine on which Torpor can be treated roughly. */
import { copyFileSync, mkdirSync, readdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { packDisk } from "../../src/images/convert/disk.ts";
import { unpackTar } from "../../src/images/convert/tree.ts";
import { readSetting } from "../../src/settings/settings.ts";
import { ensurePiece } from "../../src/setup/cache.ts";
import { mmdebstrap } from "../../src/setup/debian.ts";
import { REQUIREMENTS } from "../../src/setup/requirements.ts";

export const CACHE = readSetting("cacheDir", process.env);
export const SHELL_PORT = 2323;

/** The machine has no network, so it has all that set-up would install. */
const PACKAGES = [
  "systemd systemd-sysv dbus libpam-systemd iproute2 procps sudo apparmor apparmor-profiles libstdc++6 libatomic1",
  ...new Set(REQUIREMENTS.flatMap(({ packages }) => packages)),
].join(" ");

const FILES = {
  "etc/systemd/system/soak.service": `[Unit]
DefaultDependencies=no
After=systemd-remount-fs.service
Before=local-fs.target
[Service]
Type=oneshot
RemainAfterExit=yes
StandardOutput=journal+console
ExecStart=/bin/sh -ec 'insmod /etc/virtio_blk.ko.xz; mount /dev/vda /opt; . /opt/torpor/soak/support/host-boot.sh'
`,
  "etc/systemd/system/shell.socket": `[Socket]\nListenStream=${SHELL_PORT}\nAccept=yes\n`,
  "etc/systemd/system/shell@.service": `[Service]
ExecStart=-/bin/bash
StandardInput=socket
KillMode=process
CPUWeight=100
TasksMax=infinity
Environment=HOME=/root TORPOR_CACHE_DIR=/opt/cache NO_COLOR=1
`,
};

const CUSTOMIZE = `set -e
groupadd --force --system kvm
useradd --create-home --uid 1000 --groups kvm user
echo "user ALL=NOPASSWD: ALL" > /etc/sudoers.d/user
echo 127.0.0.1 localhost > /etc/hosts
echo localhost > /etc/hostname
systemctl add-wants sysinit.target soak.service
systemctl add-wants sockets.target shell.socket
systemctl mask tmp.mount getty.target ldconfig.service systemd-firstboot.service apparmor.service timers.target e2scrub_reap.service`;

/** A qcow2 file. */
export async function hostImage(modules: string) {
  const dir = await ensurePiece(
    CACHE,
    {
      kind: "soak-host",
      title: "the emulated host's system",
      inputs: [PACKAGES, FILES, CUSTOMIZE, modules],
      async build(result, scratch) {
        const [archive, files] = [join(scratch, "host.tar"), join(scratch, "files")];
        for (const [path, text] of Object.entries(FILES)) {
          mkdirSync(dirname(join(files, path)), { recursive: true });
          writeFileSync(join(files, path), text);
        }
        copyFileSync(join(modules, "kernel/drivers/block/virtio_blk.ko.xz"), join(files, "etc/virtio_blk.ko.xz"));
        const options = [
          ...["--variant=essential", "--format=tar", `--include=${PACKAGES}`, "--dpkgopt=force-unsafe-io"],
          ...readdirSync(files).map((name) => `--customize-hook=sync-in "${join(files, name)}" /${name}`),
          `--customize-hook=chroot "$1" sh -c '${CUSTOMIZE}'`,
        ];
        await mmdebstrap(options, archive, console.log);
        await unpackTar({ dir: scratch }, archive);
        await packDisk({ dir: scratch }, join(result, "disk.qcow2"));
      },
    },
    console.log,
  );
  return join(dir, "disk.qcow2");
}
