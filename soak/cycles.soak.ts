import { hash } from "node:crypto";
import { expect, test } from "vitest";
import { audit } from "../test/reliability/support/audit.ts";
import { useDaemon } from "../test/support/suite.ts";

const CYCLES = Number(process.env.SOAK_CYCLES ?? 2500);
const SAMPLE = Math.floor(CYCLES / 10);
const BYTES = 32 * 2 ** 20;
const WRITES = 4;

/** Applies each line's writes to its memory and to a file. An empty line asks for the hashes of both. */
const WRITER = `
import hashlib, os, sys
memory = bytearray(${BYTES}); file = os.open("scattered", os.O_RDWR | os.O_CREAT); os.truncate(file, ${BYTES})
for line in sys.stdin:
    if not line.strip(): break
    cycle, *places = map(int, line.split())
    for at in places:
        memory[at:at + 4] = cycle.to_bytes(4, "big"); os.pwrite(file, memory[at:at + 4], at)
    print(cycle, flush=True)
print(hashlib.sha256(memory).hexdigest())`;

const daemon = useDaemon();
const median = (values: number[]) => values.toSorted((a, b) => a - b)[Math.floor(values.length / 2)];

test(`${CYCLES} cycles of one sandbox with scattered writes`, async () => {
  const id = await daemon.create();
  const command = `sandboxes/${id}/commands/${(await daemon.background(id, ["python3", "-c", WRITER], { openStdin: true })).id}`;
  let offset = 0;
  async function tell(line: string) {
    await daemon.post(`${command}/stdin`, `${line}\n`);
    let answer = "";
    for await (const { data = "" } of daemon.events("GET", `${command}/output?offset=${offset}`)) {
      answer += data;
      if (answer.endsWith("\n")) break;
    }
    offset += answer.length;
    return answer.trim();
  }

  const expected = Buffer.alloc(BYTES);
  const [resumeMs, storedMiB] = [[], []];
  for (let cycle = 1; cycle <= CYCLES; cycle++) {
    const places = Array.from({ length: WRITES }, () => Math.floor(Math.random() * (BYTES - 4)));
    for (const at of places) expected.writeUInt32BE(cycle, at);
    expect(await tell(`${cycle} ${places.join(" ")}`)).toBe(`${cycle}`);
    storedMiB.push((await daemon.pause(id)).storedBytes / 2 ** 20);
    const began = performance.now();
    await daemon.resume(id);
    resumeMs.push(performance.now() - began);
    if (cycle % SAMPLE) continue;
    const [ms, most] = [median(resumeMs.slice(-SAMPLE)), Math.max(...storedMiB.slice(-SAMPLE))];
    console.log(`cycle ${cycle}: median resume ${ms.toFixed(0)} ms, at most ${most.toFixed(0)} MiB stored`);
  }

  const sum = hash("sha256", expected);
  expect(await tell("")).toBe(sum);
  expect(await daemon.sh(id, "dd if=scattered iflag=direct bs=1M status=none | sha256sum")).toContain(sum);
  expect(median(resumeMs.slice(-SAMPLE))).toBeLessThan(2 * median(resumeMs.slice(0, SAMPLE)));
  // Compaction makes a sawtooth, so the peaks are compared.
  const [middle, last] = [1, 2].map((third) =>
    Math.max(...storedMiB.slice((third * CYCLES) / 3, ((third + 1) * CYCLES) / 3)),
  );
  expect(last).toBeLessThan(1.5 * middle);
  await audit(daemon);
});
