import { mkdirSync, mkdtempSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { packageRoot } from "../../src/host/paths.ts";
import { start } from "../support/cli.ts";
import { CLI } from "../support/daemon.ts";
import { samplesOf, TUTORIALS } from "../support/manual.ts";
import { ensurePython, PYTHON, PYTHON_SOURCE } from "../support/python.ts";
import { useDaemon } from "../support/suite.ts";

const daemon = useDaemon();
const END_OF_SAMPLE = "\x1e";

/** What a reader types to use a sample, once it is saved in `file`. */
const HOW_TO_RUN = {
  sh: (file) => `. ${file}`,
  js: (file) => `node ${file}`,
  python: (file) => `${PYTHON} -B ${file}`,
  dockerfile: (file) => `cp ${file} Dockerfile`,
};

/** An empty folder to work in, beside the packages and the command that the reader has installed. */
function makeDesk() {
  const desk = mkdtempSync(join(tmpdir(), "torpor-samples-"));
  onTestFinished(() => rmSync(desk, { recursive: true }));
  for (const folder of ["node_modules", "bin", "work"]) mkdirSync(join(desk, folder));
  symlinkSync(packageRoot, join(desk, "node_modules/torpor"));
  symlinkSync(join(packageRoot, "node_modules/e2b"), join(desk, "node_modules/e2b"));
  symlinkSync(CLI, join(desk, "bin/torpor"));
  return desk;
}

/** Each line must be a line of the output, in order. An ellipsis stands for any text. */
function patternOf(output) {
  const lines = output.trimEnd().split("\n");
  const escaped = lines.map((line) => line.replace(/[$()*+.?[\\\]^{|}]/g, "\\$&").replaceAll("…", ".*"));
  return new RegExp(escaped.map((line) => `^${line}$`).join("[^]*"), "m");
}

const toRun = (page) => samplesOf(page).filter(({ whyNotRun }) => !whyNotRun);

test.for(TUTORIALS.filter((page) => toRun(page).length > 0))(
  "the samples in %s run in order as they are written, and print what it shows",
  async (page) => {
    const [samples, desk] = [toRun(page), makeDesk()];
    if (samples.some(({ language }) => language === "python")) await ensurePython();
    onTestFinished(async () => {
      for (const { id } of (await daemon.get("sandboxes")).items) await daemon.remove(id);
    });
    const script = samples.map(({ language, code }, i) => {
      const file = join(desk, `${i}.${language === "js" ? "mjs" : language}`);
      writeFileSync(file, code.replaceAll("npx torpor", "torpor"));
      return `${HOW_TO_RUN[language](file)}\nprintf '${END_OF_SAMPLE}'`;
    });
    const env = {
      ...daemon.clientEnv,
      ...{ PATH: `${desk}/bin:${process.env.PATH}`, PYTHONPATH: PYTHON_SOURCE, GITHUB_TOKEN: "not-a-real-token" },
      ...{ no_proxy: "*", E2B_DEBUG: "" },
    };
    const run = start("bash", ["-ec", script.join("\n")], env, { cwd: join(desk, "work"), input: "" });
    const { code, stdout, stderr } = await run.done;
    const printed = stdout.split(END_OF_SAMPLE);
    expect(code, `${samples[printed.length - 1]?.code}\n${stderr}`).toBe(0);
    for (const [i, { code, output }] of samples.entries())
      if (output) expect(printed[i], code).toMatch(patternOf(output));
  },
);

test("a daemon that emulates says at start-up what that costs", async () => {
  const { accel } = await daemon.get("health");
  expect(/software emulation.*7 to 11 times.*Use KVM in production.*nested/s.test(daemon.said)).toBe(accel === "tcg");
});
