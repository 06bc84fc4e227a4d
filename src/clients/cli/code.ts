/** `torpor sandbox code` and `torpor sandbox context`. */
import { randomUUID } from "node:crypto";
import { mkdirSync, writeFileSync } from "node:fs";
import { extname, join } from "node:path";
import { text } from "node:stream/consumers";
import type { Command, OptionValues } from "commander";
import type { CodeOptions, CodeResult } from "../sdk/index.ts";
import { readText } from "../sdk/node/local-file.ts";
import { examples, forEach, reportFailure, sandboxOf, subcommand } from "./client.ts";
import { ENV_FILE, variablesOf } from "./env-file.ts";
import { print, printList, printRecord } from "./print.ts";
import { OWN_FAILURE } from "./run.ts";
import * as value from "./values.ts";

const LANGUAGE = ["-l, --language <language>", "python (unless given), javascript, typescript or bash"] as const;
const PICTURES = { png: "base64", jpeg: "base64", pdf: "base64", svg: "utf8" } as const;
const TIMED_OUT = 124;

function show(result: CodeResult, directory: string | undefined): void {
  if (result.text !== undefined) print(result.text);
  for (const [kind, encoding] of Object.entries(PICTURES)) {
    const content = result[kind as keyof typeof PICTURES];
    if (!content) continue;
    const path = directory && join(directory, `${randomUUID().slice(0, 8)}.${kind}`);
    if (path) writeFileSync(path, content, { encoding, flag: "wx" });
    console.error(path ? `Saved ${path}` : `This result has a ${kind} picture. Add --save DIRECTORY to keep it.`);
  }
}

async function run(id: string, given: string | undefined, flags: OptionValues): Promise<void> {
  const { file, context: contextId, save, json } = flags;
  if (file && given !== undefined) throw new Error("Give the code or --file, and not both.");
  if (!file && given === undefined && process.stdin.isTTY)
    throw new Error("Give the code as an argument, with --file, or on standard input.");
  const code = file ? readText(file) : (given ?? (await text(process.stdin)));
  const byName = file && !contextId ? /^\.[cm]?(py|js|ts|sh)$/i.exec(extname(file))?.[1] : undefined;
  if (save) mkdirSync(save, { recursive: true });
  const shown: CodeOptions = {
    onStdout: (said) => new Promise((written) => process.stdout.write(said, written)),
    onStderr: (said) => new Promise((written) => process.stderr.write(said, written)),
    onResult: (result) => show(result, save),
  };
  const execution = await (await sandboxOf(id)).runCode(code, {
    ...{ language: flags.language ?? byName, contextId, timeoutSecs: flags.timeout, env: await variablesOf(flags) },
    ...(!json && shown),
  });
  const { exception, timedOut } = execution;
  if (json) printRecord(execution, flags);
  else if (timedOut) console.error("torpor: The code timed out, and was interrupted.");
  else if (exception) console.error("%s", exception.traceback.trimEnd() || `${exception.name}: ${exception.value}`);
  process.exitCode = timedOut ? TIMED_OUT : exception ? 1 : 0;
}

export function codeCommands(parent: Command): void {
  subcommand(parent, "code <sandbox> [code]", "Run code in a context that keeps its variables")
    .option(...LANGUAGE)
    .option("-c, --context <context>", "in place of the language's default context")
    .option("-f, --file <path>", "the code, whose extension gives the language; standard input works too")
    .option("-e, --env <name=value>", "a variable for this call; repeatable", value.variables)
    .option(...ENV_FILE)
    .option("--timeout <duration>", `interrupt it after this long, and exit with ${TIMED_OUT}`, value.seconds)
    .option("--save <directory>", "where to put the pictures that it shows")
    .addHelpText(
      "after",
      `\nThe exit code is 1 if the code throws, and ${OWN_FAILURE} if Torpor itself fails.\n${examples(
        "torpor sandbox create --name data --image code-interpreter",
        "torpor sandbox code data 'x = 6'",
        "torpor sandbox code data 'x * 7'",
      )}`,
    )
    .action((id, code, flags) =>
      run(id, code, flags).catch((error: unknown) => reportFailure(error, flags.json, OWN_FAILURE)),
    );

  const context = parent.command("context").description("Manage the contexts that code runs in");
  const contextsOf = async (id: string) => (await sandboxOf(id)).contexts;
  subcommand(context, "create <sandbox>", "Start another context, and print its id")
    .option(...LANGUAGE)
    .option("-w, --cwd <path>", "where it starts")
    .action(async (id, { language, cwd, json }) => {
      const made = await (await contextsOf(id)).create({ language, cwd });
      printRecord(made, { json }, made.id);
    });
  subcommand(context, "list <sandbox>", "List a sandbox's contexts")
    .option("-q, --quiet", "print only ids")
    .action(async (id, flags) =>
      printList(await (await contextsOf(id)).list(), flags, {
        ID: (item) => item.id,
        LANGUAGE: (item) => item.language,
        DIRECTORY: (item) => item.cwd,
      }),
    );
  for (const [verb, description, done] of [
    ["restart", "Clear a context's variables", "Restarted"],
    ["delete", "End a context", "Deleted"],
  ] as const) {
    subcommand(context, `${verb} <sandbox> <context...>`, description).action(async (id, ids, flags) => {
      const contexts = await contextsOf(id);
      await forEach<unknown>(ids, flags, contexts[verb].bind(contexts), (_, each) => `${done} ${each}`);
    });
  }
}
