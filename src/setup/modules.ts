import { cp, readdir, readFile } from "node:fs/promises";
import { basename, join } from "node:path";
import { findProgram, run } from "../host/programs.ts";
import type { Piece } from "./cache.ts";

/** In load order. */
export const GUEST_MODULES = ["virtio_pci", "virtio_console", "virtio_blk", "ext4", "virtio_net"];

/**
 * What a guest can load later, as the starts of paths under `kernel/`. Each byte takes a byte of every guest's memory,
 * so this leaves out drivers of hardware that no guest has, and the large network and cluster file systems.
 */
const LOADABLE = [
  ["net/netfilter/", "net/bridge/", "net/ipv4/", "net/ipv6/", "net/8021q/", "net/xfrm/", "net/tls/"],
  ["net/netlink/", "net/packet/", "net/unix/"],
  ["sch_netem", "sch_htb", "sch_tbf", "sch_prio", "sch_fq", "sch_ingress", "cls_", "act_mirred"].map(
    (name) => `net/sched/${name}`,
  ),
  ["tun", "veth", "dummy", "ifb", "macvlan", "ipvlan/", "vxlan/", "wireguard/"].map((name) => `drivers/net/${name}`),
  ["drivers/block/loop", "drivers/block/nbd", "drivers/block/zram/"],
  ["fs/overlayfs/", "fs/fuse/", "fs/squashfs/", "fs/erofs/", "fs/isofs/", "fs/fat/", "fs/binfmt_misc"],
  ["cp437", "ascii", "utf8"].map((name) => `fs/nls/nls_${name}`),
].flat();

export interface KernelModule {
  name: string;
  /** Of the compressed file, under the modules' folder. */
  path: string;
  code: Buffer;
}

/** The kernel takes `-` and `_` in a module's name to be the same. */
const nameOf = (path: string): string =>
  basename(path)
    .replace(/\.ko.*/, "")
    .replaceAll("-", "_");

async function moduleFiles(modulesDir: string): Promise<string[]> {
  return (await readdir(modulesDir, { recursive: true })).filter((path) => path.endsWith(".ko.xz")).sort();
}

/** The wanted modules that are not built in, decompressed, each after the ones it depends on. */
export async function modulesInLoadOrder(modulesDir: string, wanted: string[]): Promise<KernelModule[]> {
  const paths = new Map((await moduleFiles(modulesDir)).map((path) => [nameOf(path), path]));
  const seen = new Set((await readFile(join(modulesDir, "modules.builtin"), "utf8")).split("\n").map(nameOf));
  const ordered: KernelModule[] = [];

  async function add(name: string): Promise<void> {
    if (seen.has(name)) return;
    seen.add(name);
    const path = paths.get(name);
    if (!path) throw new Error(`The guest kernel has no module named ${name}.`);
    const code = await run("xz", ["--decompress", "--stdout", join(modulesDir, path)]);
    const depends = /\0depends=([\w,-]*)\0/.exec(code.toString("latin1"))?.[1] ?? "";
    for (const dependency of depends.split(",").filter(Boolean)) await add(nameOf(dependency));
    ordered.push({ name, path, code });
  }

  for (const name of wanted) await add(name);
  return ordered;
}

/** The modules that a guest can load, with depmod's lists, laid out as in `/lib/modules/RELEASE`. */
export function loadableModulesPiece(kernelDir: string, kernelId: string): Piece {
  return {
    kind: "modules",
    title: "the guest kernel's modules",
    inputs: [kernelId, LOADABLE],
    async build(dir, scratch) {
      // depmod wants the folder named as a release, and writes that name nowhere.
      const [all, chosen] = [join(kernelDir, "modules"), join(scratch, "lib/modules/0.0")];
      const wanted = (await moduleFiles(all)).filter((path) =>
        LOADABLE.some((start) => path.startsWith(`kernel/${start}`)),
      );
      const modules = await modulesInLoadOrder(all, wanted.map(nameOf));
      const lists = ["modules.builtin", "modules.builtin.modinfo", "modules.order"];
      for (const path of [...lists, ...modules.map(({ path }) => path)]) await cp(join(all, path), join(chosen, path));
      await run(findProgram("depmod") ?? "depmod", ["--basedir", scratch, "0.0"]);
      await cp(chosen, dir, { recursive: true });
    },
  };
}
