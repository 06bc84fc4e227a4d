import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { packageRoot } from "../host/paths.ts";
import type { ImageConfig } from "../images/convert/config.ts";
import { ensurePiece, folderOf } from "./cache.ts";
import { ensureImage, imagePiece } from "./images.ts";
import { initramfsPiece } from "./initramfs.ts";
import { kernelPiece } from "./kernel.ts";
import { loadableModulesPiece } from "./modules.ts";
import type { Progress } from "./progress.ts";

/** Files in the cache. Whoever needs them for longer than the cache lasts makes a copy. */
export interface GuestAssets {
  kernel: string;
  initramfs: string;
  /** Content hash of the kernel and the initramfs. */
  bootId: string;
  /** A qcow2 file. */
  baseDisk: string;
  /** Content hash of the base disk. */
  baseId: string;
  baseConfig: ImageConfig;
  /** The folders of the cache that all this takes. */
  folders: string[];
}

async function ensureBoot(
  cacheDir: string,
  progress: Progress,
  agentDir: string,
): Promise<Pick<GuestAssets, "kernel" | "initramfs" | "bootId" | "folders">> {
  const kernelDir = await ensurePiece(cacheDir, kernelPiece(), progress);
  const kernelId = await readFile(join(kernelDir, "id"), "utf8");
  const modulesDir = await ensurePiece(cacheDir, loadableModulesPiece(kernelDir, kernelId), progress);
  const bootDir = await ensurePiece(
    cacheDir,
    await initramfsPiece(agentDir, kernelDir, modulesDir, progress),
    progress,
  );
  return {
    kernel: join(kernelDir, "vmlinuz"),
    initramfs: join(bootDir, "initramfs"),
    bootId: await readFile(join(bootDir, "id"), "utf8"),
    folders: [kernelDir, modulesDir, bootDir],
  };
}

/** Whether the cache has all that takes a download. */
export function hasAssets(cacheDir: string): boolean {
  return [kernelPiece(), imagePiece("base", () => {})].every((piece) => existsSync(folderOf(cacheDir, piece)));
}

/** Builds what is missing or outdated. Safe to interrupt, and to run in several processes at once. */
export async function ensureAssets(
  cacheDir: string,
  progress: Progress,
  agentDir = join(packageRoot, "agent"),
): Promise<GuestAssets> {
  const work = [ensureBoot(cacheDir, progress, agentDir), ensureImage(cacheDir, "base", progress)] as const;
  await Promise.allSettled(work);
  const [boot, base] = await Promise.all(work);
  const folders = [...boot.folders, dirname(base.disk)];
  return { ...boot, folders, baseDisk: base.disk, baseId: base.id, baseConfig: base.config };
}
