import { existsSync, readFileSync } from "node:fs";
import { statfs } from "node:fs/promises";
import { availableParallelism, release, tmpdir, totalmem } from "node:os";
import { dirname, join, resolve } from "node:path";
import { bubblewrap, jailArguments, OWN_BUBBLEWRAP } from "../engine/qemu/jail.ts";
import type { Accel } from "../host/arch.ts";
import { run } from "../host/programs.ts";
import { inWorkspace, runJailed } from "../images/convert/jail.ts";
import { messageOf, TorporError } from "../schema/errors.ts";
import { GIB } from "../schema/units.ts";
import { chooseAccel } from "./accel.ts";
import { hasOutdatedCopy, mayRestrictJails } from "./apparmor.ts";
import { describeProblem, type Finding, inspectSystem } from "./requirements.ts";

export interface Check {
  name: string;
  /** "fail" means that sandboxes cannot run. */
  status: "ok" | "warn" | "fail";
  detail: string;
}

export interface DoctorOptions {
  home: string;
  cacheDir: string;
  accel: Accel | "auto";
}

const LOW_SPACE_BYTES = 5 * GIB;

/** An import needs a capability for this, which AppArmor may let bubblewrap grant and then refuse to honour. */
const READ_THE_UNREADABLE = ["sh", "-c", "umask 777 && echo > file && cat file"];

/** Kernel settings that forbid an ordinary user's jail: the value that does so, and the cure. */
const NAMESPACE_SWITCHES = [
  {
    setting: "kernel.apparmor_restrict_unprivileged_userns",
    forbids: "1",
    cure: "Run `torpor setup` on the host. In a container, run as root with the capability SYS_ADMIN",
  },
  { setting: "kernel.unprivileged_userns_clone", forbids: "0", cure: "Set it to 1 with sysctl" },
  { setting: "user.max_user_namespaces", forbids: "0", cure: "Raise it with sysctl, or run as root" },
];

function explainJailFailure(): string {
  if (mayRestrictJails() && !existsSync(OWN_BUBBLEWRAP))
    return "AppArmor may be the cause. `torpor setup` gives Torpor a bubblewrap with a profile of its own.";
  const culprit = NAMESPACE_SWITCHES.find(({ setting, forbids }) => {
    const path = join("/proc/sys", ...setting.split("."));
    return existsSync(path) && readFileSync(path, "utf8").trim() === forbids;
  });
  if (culprit) return `${culprit.setting} is ${culprit.forbids}. ${culprit.cure}.`;
  return "It needs user namespaces. In a container, the seccomp and AppArmor profiles must allow them.";
}

export async function checkJail(): Promise<Check> {
  try {
    // A VM's jail and an import's need different rights.
    await run(bubblewrap(), jailArguments({ program: "true", readOnly: {}, writable: {}, home: "" }));
    await inWorkspace(tmpdir(), (workspace) => runJailed(workspace, READ_THE_UNREADABLE));
    if (hasOutdatedCopy())
      return {
        name: "jail",
        status: "warn",
        detail: `${OWN_BUBBLEWRAP} is older than the system's. Run \`torpor setup\`.`,
      };
    return { name: "jail", status: "ok", detail: "bubblewrap can isolate a process" };
  } catch (error) {
    const detail = error instanceof TorporError ? error.message : `${messageOf(error)}. ${explainJailFailure()}`;
    return { name: "jail", status: "fail", detail };
  }
}

function checkMachine(): Check {
  const size = `${availableParallelism()} cores, ${(totalmem() / GIB).toFixed(1)} GiB of memory`;
  return {
    name: "machine",
    status: "ok",
    detail: `Linux ${release()} on ${process.arch}, ${size}, Node ${process.version}`,
  };
}

function checkAccel(setting: Accel | "auto"): Check {
  const name = "accelerator";
  try {
    const { accel, reason } = chooseAccel(setting);
    if (accel === "kvm") return { name, status: "ok", detail: `KVM: ${reason}` };
    return { name, status: "warn", detail: `software emulation (tcg), so guests compute slowly: ${reason}` };
  } catch (error) {
    return { name, status: "fail", detail: messageOf(error) };
  }
}

function checkProgram(finding: Finding): Check {
  const name = finding.packages[0] ?? finding.name;
  if (!finding.problem) return { name, status: "ok", detail: [finding.name, finding.version].join(" ").trim() };
  const status = finding.purpose === "running sandboxes" ? "fail" : "warn";
  return { name, status, detail: `${describeProblem(finding)}. Run \`torpor setup\`.` };
}

async function checkSpace(name: string, dir: string): Promise<Check> {
  let existing = resolve(dir);
  while (!existsSync(existing)) existing = dirname(existing);
  const { bavail, bsize } = await statfs(existing);
  const free = bavail * bsize;
  return {
    name,
    status: free < LOW_SPACE_BYTES ? "warn" : "ok",
    detail: `${dir}, ${(free / GIB).toFixed(1)} GiB free`,
  };
}

/** Changes nothing on the machine. */
export async function examineMachine({ home, cacheDir, accel }: DoctorOptions): Promise<Check[]> {
  return [
    checkMachine(),
    checkAccel(accel),
    await checkJail(),
    await checkSpace("home", home),
    await checkSpace("cache", cacheDir),
    ...(await inspectSystem()).map(checkProgram),
  ];
}
