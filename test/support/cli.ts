import { spawn } from "node:child_process";
import { once } from "node:events";
import { until } from "./api.ts";

/** Starts a program. Awaiting `done` gives its exit code and output. */
export function start(program: string, args: string[], env: object, { input, cwd }: { input?; cwd?: string } = {}) {
  const child = spawn(program, args, { env: { ...process.env, ...env }, cwd });
  const chunks = { stdout: [], stderr: [] };
  for (const name of ["stdout", "stderr"]) child[name].on("data", (chunk) => chunks[name].push(chunk));
  child.stdin.on("error", () => {});
  // Otherwise its input stays open and silent, as it does under many a parent.
  if (input !== undefined) child.stdin.end(input);
  const output = () => {
    const bytes = Buffer.concat(chunks.stdout);
    return { bytes, stdout: bytes.toString(), stderr: Buffer.concat(chunks.stderr).toString() };
  };
  return {
    child,
    says: (text: string) => until(() => output().stdout.includes(text), 200_000),
    done: once(child, "close").then(([code]) => ({ code, ...output() })),
  };
}
