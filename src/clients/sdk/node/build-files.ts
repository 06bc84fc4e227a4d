/** Finds a directory's Dockerfile and .dockerignore as Docker does. The daemon reads what is in them. */
import { existsSync, statSync } from "node:fs";
import { join } from "node:path";
import { MIB } from "../../../schema/units.ts";
import type { BuildFiles } from "../builds.ts";
import { invalid } from "../errors.ts";
import { readText } from "./local-file.ts";

const NAMES = ["Dockerfile", "dockerfile", "Containerfile"];

function readSmallText(path: string): string {
  const found = statSync(path, { throwIfNoEntry: false });
  if (!found || found.isDirectory()) throw invalid(`There is no file at ${path}.`);
  if (found.size > MIB) throw invalid(`${path} has over 1 MiB, which is too much for a build to read.`);
  return readText(path);
}

export function readBuildFiles(directory: string, { file, dockerfile, dockerignore }: BuildFiles): BuildFiles {
  if (!statSync(directory, { throwIfNoEntry: false })?.isDirectory()) throw invalid(`${directory} is not a directory.`);
  if (file && dockerfile !== undefined) throw invalid("Give only one of `file` and `dockerfile`.");
  const path = dockerfile === undefined && (file || NAMES.map((name) => join(directory, name)).find(existsSync));
  if (path === undefined) throw invalid(`${directory} has no Dockerfile. Name one with \`file\`.`);
  const ignore = [path && `${path}.dockerignore`, join(directory, ".dockerignore")].find((at) => at && existsSync(at));
  return {
    dockerfile: path ? readSmallText(path) : dockerfile,
    dockerignore: dockerignore ?? (ignore ? readSmallText(ignore) : undefined),
  };
}
