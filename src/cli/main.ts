import { Command } from "commander";
import { messageOf } from "../errors.ts";
import { flagOf, readSetting, SETTINGS } from "../settings.ts";

const program = new Command("torpor");
const serve = program.command("serve").action(async (flags) => (await import("./serve.ts")).runServe(flags));
for (const [key, { help }] of Object.entries(SETTINGS)) serve.option(`${flagOf(key)} <value>`, help);
program
  .command("setup")
  .action(async () => (await import("./setup.ts")).runSetup({ cacheDir: readSetting("cacheDir", process.env) }));
await program.parseAsync().catch((error: unknown) => {
  console.error(`torpor: ${messageOf(error)}`);
  process.exit(1);
});
