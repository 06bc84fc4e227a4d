/** Turns a container image or a tar file into a disk. Every program that reads the input runs in a jail. */

import { stat } from "node:fs/promises";
import { join } from "node:path";
import pLimit from "p-limit";
import { z } from "zod";
import { ProgramError } from "../../host/programs.ts";
import { TorporError } from "../../schema/errors.ts";
import { type ImageConfig, ROOTFS_CONFIG } from "./config.ts";
import { packDisk } from "./disk.ts";
import { readDocument } from "./documents.ts";
import { fetchFromDockerTree, fetchFromOciTree, fetchFromRegistry, type RegistrySource } from "./fetch.ts";
import { inWorkspace } from "./jail.ts";
import { applyLayers } from "./layers.ts";
import { type Conversion, fillWithinLimits, IMAGE_LIMITS, type Size } from "./size.ts";
import { TREE, unpackTar } from "./tree.ts";

export type { ImageConfig } from "./config.ts";
export { makeEmptyDisk } from "./disk.ts";
export { removeWorkDir } from "./jail.ts";
export { isOnThisMachine, parseReference } from "./reference.ts";
export { IMAGE_LIMITS } from "./size.ts";

export type ImageSource = RegistrySource | { kind: "archive"; path: string };

export interface ConvertOptions {
  source: ImageSource;
  /** For temporary files, which are removed however the conversion ends. After a crash, use `removeWorkDir`. */
  workDir: string;
  /** The disk file to write. It appears whole or not at all. */
  output: string;
  progress?: (line: string) => void;
  signal?: AbortSignal;
  limits?: Size;
}

const converting = pLimit(2);

const DockerManifest = z.array(z.object({ Config: z.string(), Layers: z.array(z.string()) })).nonempty();
const OciMarker = z.object({ imageLayoutVersion: z.string() });

/** Unpacks first and looks afterwards, so that a compressed root file system is read only once. */
async function unpackArchive(conversion: Conversion, path: string): Promise<ImageConfig> {
  if (!(await stat(path).catch(() => undefined))?.isFile()) {
    throw new TorporError("invalid_request", `The archive ${path} is missing or is not a file.`);
  }
  const step = { path: TREE, title: "Unpacking the archive" };
  const { files } = await fillWithinLimits(conversion, step, (workspace) => unpackTar(workspace, path));
  if (files <= 1) throw new TorporError("invalid_request", "The archive holds no files.");

  const tree = join(conversion.dir, TREE);
  // Docker's newer archives are both kinds, and only this view leaves out the platforms that were never pulled.
  if (await readDocument(join(tree, "manifest.json"), DockerManifest)) {
    await fetchFromDockerTree(conversion);
  } else if (await readDocument(join(tree, "oci-layout"), OciMarker)) {
    await fetchFromOciTree(conversion);
  } else {
    return ROOTFS_CONFIG;
  }
  return applyLayers(conversion);
}

/** Leaves the queue at once if the signal aborts. Work that has begun is waited for. */
function inTurn<T>(signal: AbortSignal | undefined, work: () => Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const leave = (): void => reject(signal?.reason);
    signal?.addEventListener("abort", leave);
    converting(() => {
      signal?.removeEventListener("abort", leave);
      signal?.throwIfAborted();
      return work();
    }).then(resolve, reject);
  });
}

/** A tool that fails on an image is blamed on the image, unless its words point at this machine. */
function explain(error: unknown): unknown {
  if (!(error instanceof ProgramError)) return error;
  const cause = error;
  const said = error.log.replace(/^time=.*? msg="(.*)"\s*$/gm, "$1").replaceAll('\\"', '"') || error.message;
  if (/no space left on device|disk quota exceeded/i.test(said)) {
    return new TorporError("disk_full", "The disk filled up while the image was being converted.", { cause });
  }
  if (/^bwrap: |^sh: .*not found$/m.test(said)) {
    return new TorporError("internal", `Cannot import images here; run \`torpor doctor\`. ${said}`, { cause });
  }
  return new TorporError("invalid_request", `The image cannot be imported: ${said}`, { cause });
}

/** Writes the image's files to `output` as a disk, and resolves to how commands start in it. */
export function convertImage(options: ConvertOptions): Promise<ImageConfig> {
  const { source, workDir, output, progress = () => {}, signal, limits = IMAGE_LIMITS } = options;
  return inWorkspace(workDir, async ({ dir }) => {
    const conversion = { dir, signal, limits, progress };
    // A pull takes no turn, so that a slow registry holds up no other import.
    if (source.kind === "registry") await fetchFromRegistry(conversion, source);
    return inTurn(signal, async () => {
      const config = await (source.kind === "registry"
        ? applyLayers(conversion)
        : unpackArchive(conversion, source.path));
      progress("Making the disk");
      await packDisk(conversion, output);
      return config;
    });
  }).catch((error) => {
    throw explain(error);
  });
}
