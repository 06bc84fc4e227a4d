/** `--env-file`. */
import type { OptionValues } from "commander";
import { readText } from "../sdk/node/local-file.ts";
import { repeated } from "./values.ts";

const ASSIGNMENT = /^\s*(export\s+)?[\w.-]+(\s*=|:\s)/;

export const ENV_FILE = [
  "--env-file <path>",
  "variables from a file of NAME=value lines; repeatable, and --env overrides it",
  repeated,
] as const;

export async function readEnvFile(path: string): Promise<Record<string, string>> {
  const text = readText(path);
  const variables = (await import("dotenv")).default.parse(text);
  // The library passes over a line that it cannot read, and the variable would be missing without a word.
  const insideValues = new Set(
    Object.values(variables).flatMap((value) => value.split("\n").map((line) => line.trim())),
  );
  for (const [i, line] of text.split(/\r\n?|\n/).entries()) {
    const inValue = insideValues.has(line.trim()) || insideValues.has(line.replace(/["'`]\s*(#.*)?$/, "").trim());
    if (ASSIGNMENT.test(line) || /^\s*(#|$)/.test(line) || inValue) continue;
    throw new Error(`Line ${i + 1} of ${path} is not NAME=value, a comment or part of a quoted value.`);
  }
  return variables;
}

/** Those of `--env-file` and `--env`, or undefined if neither was given. */
export async function variablesOf({ env, envFile }: OptionValues): Promise<Record<string, string> | undefined> {
  return envFile ? Object.assign({}, ...(await Promise.all(envFile.map(readEnvFile))), env) : env;
}
