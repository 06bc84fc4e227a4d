/** skopeo turns every kind of image into the same thing: verified, uncompressed layers in BLOBS. */

import { mkdir, rm } from "node:fs/promises";
import { join } from "node:path";
import { type JailOptions, runJailed } from "./jail.ts";
import { parseReference } from "./reference.ts";
import { type Conversion, fillWithinLimits } from "./size.ts";
import { newTree, TREE } from "./tree.ts";

export interface RegistrySource {
  kind: "registry";
  reference: string;
  /** Allows plain HTTP and unverified TLS. A registry on loopback needs no flag. */
  insecure?: boolean;
  credentials?: { username: string; password: string };
}

export const LAYOUT = "image";
export const BLOBS = `${LAYOUT}/blobs/sha256`;

const SPOOL = `${LAYOUT}/spool`;
const AUTH_FILE = "/tmp/auth.json";
const NETWORK_FILES = ["/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/ssl/certs"];
const PROXY_VARIABLE = /^(https?|no)_proxy$/i;

/** `options.input` is the auth file. It exists only in the jail's memory, and skopeo sees no other logins. */
async function copy(conversion: Conversion, title: string, source: string[], options: JailOptions = {}): Promise<void> {
  for (const path of [BLOBS, SPOOL]) await mkdir(join(conversion.dir, path), { recursive: true });
  const command = [
    ["sh", "-c", `cat > ${AUTH_FILE} && exec "$@"`, "sh"],
    ["skopeo", "--insecure-policy", "--tmpdir", SPOOL, "copy", "--quiet", "--authfile", AUTH_FILE],
    ["--remove-signatures", "--dest-decompress", ...source, `dir:${BLOBS}`],
  ].flat();
  await fillWithinLimits(conversion, { path: BLOBS, title }, (workspace) =>
    runJailed(workspace, command, { input: "{}", ...options, writable: [LAYOUT] }),
  );
}

export async function fetchFromRegistry(conversion: Conversion, source: RegistrySource): Promise<void> {
  const { registry, canonical, loopback } = parseReference(source.reference);
  const { credentials, insecure } = source;
  const auth = credentials && Buffer.from(`${credentials.username}:${credentials.password}`).toString("base64");
  const from = [`--src-tls-verify=${!(insecure || loopback)}`, `docker://${canonical}`];
  await copy(conversion, `Pulling ${canonical}`, from, {
    input: JSON.stringify({ auths: auth ? { [registry]: { auth } } : {} }),
    env: Object.fromEntries(Object.entries(process.env).filter(([name]) => PROXY_VARIABLE.test(name))),
    grants: ["--share-net", ...NETWORK_FILES.flatMap((path) => ["--ro-bind-try", path, path])],
  });
}

export async function fetchFromOciTree(conversion: Conversion): Promise<void> {
  await copy(conversion, "Reading the layers", [`oci:${TREE}`]);
}

/** skopeo takes this format only as a tar, and version 1.9 misreads a compressed one, so the tree is packed again. */
export async function fetchFromDockerTree(conversion: Conversion): Promise<void> {
  const archive = `${LAYOUT}/docker.tar`;
  await mkdir(join(conversion.dir, LAYOUT));
  await runJailed(conversion, ["tar", "--create", `--file=${archive}`, `--directory=${TREE}`, "."], {
    writable: [LAYOUT],
  });
  await newTree(conversion);
  await copy(conversion, "Reading the layers", [`docker-archive:${archive}`]);
  await rm(join(conversion.dir, archive));
}
