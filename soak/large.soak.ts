import { expect, test } from "vitest";
import { useDaemon } from "../test/support/suite.ts";
import { fillMemory } from "./support/memory.ts";

const MEMORY_MIB = Number(process.env.SOAK_MEMORY_MIB ?? 5120);
const daemon = useDaemon();

test(`every page of a nearly full guest of ${MEMORY_MIB} MiB survives, on both sides of the hole below 4 GiB`, async () => {
  const id = await daemon.create({ memoryMiB: MEMORY_MIB });
  const ranges = (await daemon.sh(id, "sudo grep '^[^ ].*System RAM' /proc/iomem")).match(/\w+(?=-)/g);
  expect(ranges.map((start) => Number.parseInt(start, 16))).toContain(2 ** 32);
  // More than fits on either side. The first pause writes a whole memory file, and the second a difference from it.
  const check = await fillMemory(daemon, id, MEMORY_MIB - 512);
  await daemon.pause(id);
  await daemon.resume(id);
  const checkMore = await fillMemory(daemon, id, 32);
  await daemon.pause(id);
  await daemon.restart();
  await daemon.resume(id);
  await check();
  await checkMore();
});
