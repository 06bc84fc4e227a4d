/** The least that a pause, a resume or a create can take on this host: the parts that none can do without, with no daemon. */
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { closeSync, fsyncSync, openSync, writeSync } from "node:fs";
import { rm } from "node:fs/promises";
import { get } from "node:http";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { Process } from "../../src/engine/qemu/processes.ts";
import { freeze, thaw } from "../../src/guest/system.ts";
import { run } from "../../src/host/programs.ts";
import { syncPaths } from "../../src/host/sync.ts";
import { heap } from "./heap.ts";
import { type Bench, fewer, type Row, sampled, summarize, type Timing, timed } from "./measure.ts";
import { Ordinary } from "./ordinary.ts";
import { FIRST_COMMAND, WRITE_A_LINE } from "./workloads.ts";

const EMPTY_SERVER = `const server = require("http").createServer((_, response) => response.end("{}"));
server.listen(0, "127.0.0.1", () => console.log(server.address().port))`;

const rowOf = (name: string, { median }: Timing): Row => ({ name, unit: "ms", torpor: median });

async function emptyCall({ runs }: Bench): Promise<Row> {
  const server = spawn(process.execPath, ["-e", EMPTY_SERVER]);
  try {
    const url = `http://127.0.0.1:${Number(String(await once(server.stdout, "data")))}`;
    const call = async (): Promise<string> => text((await once(get(url), "response"))[0]);
    return rowOf("An HTTP call to a server that does nothing", await sampled(runs, () => timed(call)));
  } finally {
    server.kill();
  }
}

async function diskWrites(bench: Bench): Promise<Row[]> {
  const path = join(bench.scratch, "floor");
  const [file, block] = [openSync(path, "w"), randomBytes(4096)];
  const record = await sampled(bench.runs, () =>
    timed(async () => {
      writeSync(file, block, 0, block.length, 0);
      fsyncSync(file);
    }),
  );
  closeSync(file);
  const large = await sampled(fewer(bench), async () => {
    await rm(path);
    return timed(() => run("dd", ["if=/dev/zero", `of=${path}`, "bs=16M", "count=32", "oflag=direct", "conv=fsync"]));
  });
  await rm(path);
  return [rowOf("A synced write of 4 KiB, as a commit is", record), rowOf("A synced write of 512 MiB", large)];
}

/** No memory is saved or loaded, since each QEMU finds it in a shared file. */
async function plainQemu(bench: Bench): Promise<Row[]> {
  const memory = `/dev/shm/torpor-floor-${process.pid}`;
  await using _memory = { [Symbol.asyncDispose]: () => rm(memory, { force: true }) };
  const devicesAlone = [
    ...["-object", `memory-backend-file,id=ram,size=1G,mem-path=${memory},share=on`],
    ...["-machine", "memory-backend=ram,suppress-vmdesc=on", "-global", "migration.send-configuration=off"],
  ];
  await using vm = await Ordinary.boot(bench, 1024, devicesAlone);
  const filename = join(vm.directory, "devices");
  const pause = async (): Promise<void> => {
    const { qmp, guest } = vm.live;
    await freeze(guest, 1, bench.host.accel);
    await Promise.all([qmp.execute("stop"), qmp.execute("xen-save-devices-state", { filename, live: false })]);
    await syncPaths([filename]);
  };
  const resumeBy = (command: string, args?: object): Promise<number> =>
    timed(() => Promise.all([vm.live.qmp.execute(command, args), thaw(vm.live.guest)]));
  const cycles = async (resume: () => Promise<number>): Promise<{ pause: Timing; resume: Timing }> => {
    const [pauses, resumes]: [number[], number[]] = [[], []];
    for (let i = 0; i < bench.runs; i++) {
      await vm.run(WRITE_A_LINE);
      pauses.push(await timed(pause));
      resumes.push(await resume());
    }
    return { pause: summarize(pauses), resume: summarize(resumes) };
  };
  const warm = await cycles(() => resumeBy("cont"));
  const resumeCold = (): Promise<number> =>
    vm.replace(devicesAlone).then(() => resumeBy("migrate-incoming", { uri: `file:${filename}` }));
  const cold = await cycles(resumeCold);
  const create = await sampled(bench.runs, async () => {
    await pause();
    await resumeCold();
    await vm.run(FIRST_COMMAND);
    return new Process(vm.live.qemu.pid ?? 0).cpuMs();
  });
  return [
    rowOf("A guest syncs a line, and plain QEMU stops it and saves only its devices", warm.pause),
    rowOf("QEMU continues, and the guest answers", warm.resume),
    rowOf("A waiting QEMU loads only the devices, and the guest answers", cold.resume),
    rowOf(`The processor time of a new QEMU that does that and runs ${FIRST_COMMAND}`, create),
  ];
}

export async function floors(bench: Bench): Promise<Row[]> {
  return [await emptyCall(bench), ...(await diskWrites(bench)), ...(await plainQemu(bench)), ...(await heap())];
}
