import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { defaultHome } from "../host/paths.ts";
import { run } from "../host/programs.ts";
import { type Service, systemctl } from "../setup/service.ts";

const POLL_MS = 500;

/** Resolves to what to tell the user, once the service's daemon has said where it listens. */
export async function whenServing(service: Service): Promise<string> {
  const file = join(service.home, "daemon.json");
  const unit = [...(service.user ? ["--user"] : []), "-u", "torpor"];
  const journal = `journalctl ${unit.join(" ")}`;
  const mainPid = async (): Promise<number> => Number(await systemctl(service, "show", "-P", "MainPID", "torpor"));
  for (const first = await mainPid(); first && (await mainPid()) === first; await sleep(POLL_MS)) {
    const daemon = existsSync(file) ? JSON.parse(readFileSync(file, "utf8")) : undefined;
    if (daemon?.pid !== first) continue;
    const finding =
      service.home === defaultHome() ? "" : `\nFor the torpor command: export TORPOR_HOME=${service.home}`;
    return `Torpor serves at ${daemon.url}, and starts at every boot.\nSettings go in ${service.settingsFile}, and \`${journal}\` has its log.${finding}`;
  }
  const log = await run("journalctl", [...unit, "--lines=10", "--output=cat"]).then(String, () => "");
  throw new Error(`The service is installed, but its daemon stopped. \`${journal}\` says why.\n${log}`.trim());
}
