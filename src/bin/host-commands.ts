/** The commands that act on this machine rather than call a daemon. Each loads its code only when it runs. */
import type { Command } from "commander";
import { count, several } from "../clients/cli/values.ts";
import { flagOf, readSetting, SETTINGS, type Settings, variableOf } from "../settings/settings.ts";

function withSettings(command: Command, keys: (keyof Settings)[]): Command {
  for (const key of keys) {
    const { help, fallback } = SETTINGS[key];
    command.option(`${flagOf(key)} <value>`, `${help} (${variableOf(key)}${fallback ? `, default ${fallback}` : ""})`);
  }
  return command;
}

export function hostCommands(program: Command): void {
  const add = (name: string, description: string, ...keys: (keyof Settings)[]): Command =>
    withSettings(program.command(name).description(description), keys);

  add("serve", "Run the daemon", ...(Object.keys(SETTINGS) as (keyof Settings)[])).action(async (flags) =>
    (await import("./serve.ts")).runServe(flags),
  );

  add("setup", "Install what is missing, and build the guest's kernel files and default image", "cacheDir")
    .option(
      "--with <images>",
      "also build these now, rather than on first use: docker, browser, code-interpreter or all",
      several,
    )
    .action(async ({ with: images = [], ...flags }) =>
      (await import("./setup.ts")).runSetup({ cacheDir: readSetting("cacheDir", process.env, flags), images }),
    );

  add("doctor", "Check this machine, and start, pause and resume a VM on it", "home", "cacheDir", "accel")
    .option("--json", "print JSON")
    .action(async ({ json, ...flags }) => {
      const read = <K extends keyof Settings>(key: K): Settings[K] => readSetting(key, process.env, flags);
      await (await import("./setup.ts")).runDoctor({
        home: read("home"),
        cacheDir: read("cacheDir"),
        accel: read("accel"),
        json,
      });
    });

  add("backup", "Copy the home, while its daemon runs or not; only what is new since the last backup there", "home")
    .argument("<folder>", "a new folder, or that of this home's earlier backup, which is replaced")
    .option("--json", "print JSON")
    .action(async (folder, { json, ...flags }) =>
      (await import("./backup.ts")).runBackup(folder, { home: readSetting("home", process.env, flags), json }),
    );

  add("restore", "Make a new home of a backup, with every sandbox as it was then, and none running", "home")
    .argument("<folder>", "that `torpor backup` wrote")
    .option("--json", "print JSON")
    .action(async (folder, { json, ...flags }) =>
      (await import("./backup.ts")).runRestore(folder, { home: readSetting("home", process.env, flags), json }),
    );

  add("service", "Run the daemon under systemd")
    .command("install")
    .description("Set up, write the unit and start it: the system's as root, and otherwise this user's own")
    .option("--home <value>", "where all state is kept; for root, /var/lib/torpor unless given")
    .option("--cache-dir <value>", "where set-up keeps what it built; for root, /var/cache/torpor unless given")
    .option("--print", "only print the unit", false)
    .action(async ({ print, ...flags }) => {
      const given = (key: "home" | "cacheDir"): string | undefined =>
        flags[key] || process.env[variableOf(key)] ? readSetting(key, process.env, flags) : undefined;
      await (await import("./setup.ts")).runServiceInstall({ home: given("home"), cacheDir: given("cacheDir"), print });
    });

  add(
    "demo",
    "Show a process surviving a pause and an idle suspend, on a temporary daemon",
    "cacheDir",
    "accel",
  ).action(async (flags) =>
    (await import("./demo.ts")).runDemo(
      readSetting("cacheDir", process.env, flags),
      readSetting("accel", process.env, flags),
    ),
  );

  add("bench", "Time wakes, pauses and creates beside ordinary QEMU, on a temporary daemon")
    .argument(
      "[cases...]",
      "wakes and idle unless given; also creates, holding, floors, freed, large, copies, crowd, resting, sleepers, turns, steps, shrunk, or all",
    )
    .option("--runs <count>", "of each measurement, 1 to 1000", count, 20)
    .option("--json", "print JSON")
    .action(async (cases, { runs, json }) => {
      if (runs < 1 || runs > 1000) throw new Error("--runs must be from 1 to 1000.");
      await (await import("../../bench/lifecycle/index.ts")).runBench({ cases, runs, json });
    });
}
