/** `torpor image` and `torpor volume`. */

import { existsSync, readFileSync, statSync } from "node:fs";
import type { Command, OptionValues } from "commander";
import { GIB } from "../../schema/units.ts";
import type { ImportOptions } from "../sdk/index.ts";
import { read } from "../sdk/node/local-file.ts";
import { buildCommand } from "./builds.ts";
import { collectionCommands, connect, examples, subcommand } from "./client.ts";
import { harmless, printRecord, relative, size, statusLine } from "./print.ts";
import * as value from "./values.ts";

const ARCHIVE = /\.(tar(\.\w+)?|tgz|txz)$/i;

async function* uploading(path: string): AsyncGenerator<Uint8Array> {
  using status = statusLine();
  const total = path === "-" ? "" : ` of ${size(statSync(path).size)}`;
  let sent = 0;
  for await (const chunk of path === "-" ? process.stdin : read(path)) {
    yield chunk;
    sent += chunk.length;
    status.show(`Uploading ${size(sent)}${total}`);
  }
}

function originOf(source: string | undefined, flags: OptionValues): Omit<ImportOptions, "name"> {
  if ([source, flags.snapshot, flags.checkpoint].filter(Boolean).length !== 1)
    throw new Error("Give one of a reference, an archive, --snapshot and --checkpoint.");
  if (!source) return { snapshotId: flags.snapshot, checkpointId: flags.checkpoint };
  // A folder that happens to have an image's name does not hide the image.
  const isFile = existsSync(source) && !statSync(source).isDirectory();
  if (source === "-" || isFile) return { archive: uploading(source) };
  if (/^[./~]/.test(source) || ARCHIVE.test(source)) throw new Error(`There is no archive at ${source}.`);
  const credentials = flags.username && {
    username: flags.username,
    password: readFileSync(0, "utf8").replace(/\r?\n$/, ""),
  };
  return { reference: source, insecure: flags.insecure, credentials };
}

function nameOf(source: string | undefined): string {
  if (!source || source === "-") throw new Error("Give the image a name with --name.");
  return (source.split("/").at(-1) ?? source).replace(ARCHIVE, "").replace(/@.*/, "");
}

export function imageCommands(program: Command): void {
  const image = program.command("image").description("Build, import, share and manage images");
  buildCommand(image.command("build"));
  subcommand(
    image,
    "import [source]",
    "Make an image from a registry reference, an archive (- is standard input), a snapshot or a checkpoint",
  )
    .alias("create")
    .option("--name <name>", "the last part of the source unless given")
    .option("--snapshot <snapshot>", "so that sandboxes start with its processes already running")
    .option("--checkpoint <checkpoint>", "so that sandboxes start on its files, at any size")
    .option("--username <name>", "for the registry; the password is read from standard input")
    .option("--insecure", "allow plain HTTP or an unverified certificate")
    .option("--no-wait", "return once the import has begun")
    .addHelpText(
      "after",
      examples(
        "torpor image import python:3.13-slim --name python",
        "docker save tools | torpor image import - --name tools",
      ),
    )
    .action(async (source, flags) => {
      const made = await (await connect()).images.import({
        ...originOf(source, flags),
        name: flags.name ?? nameOf(source),
        wait: flags.wait,
        onProgress: (progress) => flags.json || process.stderr.write(`${harmless(progress)}\n`),
      });
      printRecord(made, flags, made.name);
    });
  subcommand(image, "tag <image> <name>", "Give an image another NAME or NAME:TAG").action(async (id, name, flags) => {
    const made = await (await connect()).images.tag(id, name);
    printRecord(made, flags, made.name);
  });
  subcommand(image, "share <image> <account...>", "Let more accounts, or `all`, use an image")
    .option("--only", "and no longer those that could")
    .option("--expose <names>", "each variable that it carries, whose value they will be able to read", value.several)
    .action(async (id, given: string[], flags) => {
      const { images } = await connect();
      const earlier = flags.only ? [] : (await images.get(id)).sharedWith;
      const accounts = [...earlier, ...given];
      const made = await images.share(id, { accounts, envNames: flags.expose });
      printRecord(made, flags, `${made.name} is shared with ${made.sharedWith.join(", ") || "nobody else"}`);
    });
  subcommand(image, "unshare <image>", "Keep an image to its own account again").action(async (id, flags) => {
    const made = await (await connect()).images.share(id, { accounts: [] });
    printRecord(made, flags, `${made.name} is no longer shared`);
  });
  collectionCommands(image, "image", (torpor) => torpor.images, "Delete an image or cancel its import", {
    NAME: (item) => item.name,
    ID: (item) => item.id,
    STATUS: (item) => (item.warm ? `${item.status} (warm)` : item.status),
    SIZE: (item) => size(item.sizeBytes),
    CREATED: (item) => relative(item.createdAt),
    SHARED: (item) => item.sharedWith.join(" "),
    SOURCE: (item) => item.source,
    NOTE: (item) => item.errorMessage ?? item.progress,
  });
}

export function volumeCommands(program: Command): void {
  const volume = program.command("volume").description("Manage disks that outlive sandboxes");
  subcommand(volume, "create <name>", "Create a volume and print its id")
    .option("--size <size>", "10GiB unless given; a bare number is GiB", value.gibibytes)
    .addHelpText(
      "after",
      examples("torpor volume create data --size 20GiB", "torpor sandbox create --volume data:/data"),
    )
    .action(async (name, flags) => {
      const made = await (await connect()).volumes.create({ name, sizeGiB: flags.size });
      printRecord(made, flags, made.id);
    });
  subcommand(volume, "grow <volume>", "Make a volume larger, even while a sandbox has it")
    .alias("resize")
    .requiredOption("--size <size>", "its new size, up to 1024GiB; a bare number is GiB", value.gibibytes)
    .action(async (id, flags) => {
      const grown = await (await connect()).volumes.grow(id, { sizeGiB: flags.size });
      printRecord(grown, flags, `${grown.name} has ${size(grown.sizeGiB * GIB)}`);
    });
  collectionCommands(volume, "volume", (torpor) => torpor.volumes, "Delete a volume that no sandbox has", {
    ID: (item) => item.id,
    NAME: (item) => item.name,
    SIZE: (item) => size(item.sizeGiB * GIB),
    STORED: (item) => size(item.storedBytes),
    CREATED: (item) => relative(item.createdAt),
    "MOUNTED BY": (item) => item.mounts.map(({ sandboxId, readOnly }) => sandboxId + (readOnly ? ":ro" : "")).join(" "),
  });
}
