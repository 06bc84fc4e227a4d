/** Container images, built without a registry. They are kept beside the cache. */
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { defaultCacheDir, packageRoot } from "../../src/host/paths.ts";
import { run } from "../../src/host/programs.ts";
import { mmdebstrap } from "../../src/setup/debian.ts";
import { ensurePackages } from "../../test/support/packages.ts";

export const STORAGE = `${defaultCacheDir()}-containers`;
export const IMAGE = "localhost/torpor:test";
export const PAUSE_IMAGE = "localhost/pause:test";
const BASE = "localhost/debian:13";
const LOCAL_AUTHORITIES = "/usr/local/share/ca-certificates";

export const log = (line: string) => process.env.TEST_LOG && console.error(line);

/** In a mount namespace of its own, so that an interrupted build leaves nothing mounted. */
async function buildah(args: string[], options = {}) {
  const storage = ["--root", join(STORAGE, "root"), "--runroot", join(STORAGE, "run"), "--storage-driver", "overlay"];
  return String(await run("unshare", ["--mount", "buildah", ...storage, ...args], { onLog: log, ...options })).trim();
}

async function exportImage(name: string, archive: string) {
  await buildah(["push", "--quiet", name, `docker-archive:${archive}:${name}`]);
  return archive;
}

/** Stands in for Debian's own image, and trusts the authorities that this machine does, as behind a company's proxy. */
async function ensureBase(scratch: string) {
  await ensurePackages(["buildah", "runc"]);
  if (await buildah(["images", "--quiet", BASE]).catch(() => false)) return;
  const archive = join(scratch, "debian.tar");
  const trust = `--customize-hook=mkdir -p "$1${LOCAL_AUTHORITIES}" && cp -rT ${LOCAL_AUTHORITIES} "$1${LOCAL_AUTHORITIES}"`;
  const slim = ["doc", "man/man*", "locale"].map((name) => `--dpkgopt=path-exclude=/usr/share/${name}/*`);
  const hurried = ["--dpkgopt=force-unsafe-io", "--aptopt=#clear DPkg::Pre-Install-Pkgs"];
  await mmdebstrap(["--variant=apt", ...hurried, ...slim, trust], archive, log);
  const container = await buildah(["from", "scratch"]);
  await buildah(["add", container, archive, "/"]);
  await buildah(["commit", "--rm", container, BASE]);
}

/** Builds deploy/Containerfile, with more of Buildah's options. */
export async function buildImage(scratch: string, options: string[]) {
  await ensureBase(scratch);
  const recipe = ["--file", "deploy/Containerfile", "--build-arg", `BASE=${BASE}`, "--tag", IMAGE];
  const how = ["--jobs=2", "--pull-never", "--network=host", "--runtime=runc", ...options];
  await buildah(["build", ...how, ...recipe, "."], { cwd: packageRoot, onOutput: log });
}

/** Builds the image from nothing but its recipe, and returns the path of its archive. */
export async function buildImageArchive(scratch: string) {
  await buildImage(scratch, ["--layers"]);
  return exportImage(IMAGE, join(scratch, "torpor.tar"));
}

export function removeImage() {
  return buildah(["rmi", "--force", IMAGE]);
}

/** The container that holds a pod's namespaces. Returns the path of its archive. */
export async function buildPauseImage(scratch: string) {
  const container = await buildah(["from", "--pull-never", BASE]);
  await buildah(["config", "--entrypoint", '["/bin/sleep", "infinity"]', container]);
  await buildah(["commit", "--rm", container, PAUSE_IMAGE]);
  return exportImage(PAUSE_IMAGE, join(scratch, "pause.tar"));
}

/** Runs a command in a new container of the image, with the rights that the chart gives a pod. */
export async function runInImage(scratch: string, command: string[]) {
  const [container, unconfined] = [`torpor-${process.pid}`, join(scratch, "seccomp.json")];
  writeFileSync(unconfined, JSON.stringify({ defaultAction: "SCMP_ACT_ALLOW" }));
  await buildah(["from", "--pull-never", `--name=${container}`, `--security-opt=seccomp=${unconfined}`, IMAGE]);
  const rights = ["--runtime=runc", "--network=none", "--cap-drop=all"];
  try {
    return await buildah(["run", ...rights, container, "--", "tini", "--", ...command]);
  } finally {
    await buildah(["rm", container]);
  }
}
