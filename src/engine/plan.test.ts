import fc from "fast-check";
import { expect, test } from "vitest";
import { deltasToKeep, filesToMerge } from "./plan.ts";

const MIB = 2 ** 20;
const sizesToMerge = (...sizes) =>
  filesToMerge(sizes.map((size) => ({ bytes: size * MIB }))).map(({ bytes }) => bytes / MIB);

test("merges four or more top layers, and leaves out a much larger one or an image's", () => {
  expect([sizesToMerge(1, 1, 1), sizesToMerge(100, 1.5, 1, 1, 1)]).toEqual([[], [1.5, 1, 1, 1]]);
  const own = Array(4).fill({ bytes: 1 });
  expect(filesToMerge([{ bytes: 1 }, { bytes: 1, shared: true }, ...own])).toEqual(own);
});

test("a few small deltas are merged without the large one before them", () => {
  const [large, ...small] = [35, 5, 5, 5, 5].map((size) => ({ bytes: size * MIB }));
  expect(deltasToKeep({ earlier: [large, ...small.slice(1)], delta: small[0] })).toEqual([large]);
});

test("after any run of saves the chain is short, and each byte was copied only a few times", () => {
  const size = fc.integer({ min: 16, max: 30 }).map((bits) => 2 ** bits);
  const holds = (pattern) => {
    const layers = [];
    let [written, copied] = [0, 0];
    for (let save = 0; save < 2500; save++) {
      const bytes = pattern[save % pattern.length];
      layers.push({ bytes });
      written += bytes;
      for (let run = filesToMerge(layers); run.length; run = filesToMerge(layers)) {
        const merged = run.reduce((sum, layer) => sum + layer.bytes, 0);
        layers.splice(-run.length, run.length, { bytes: merged });
        copied += merged;
      }
      if (layers.length > 32) return false;
    }
    return copied < 20 * written;
  };
  fc.assert(fc.property(fc.array(size, { minLength: 1, maxLength: 50, size: "max" }), holds), { seed: 1 });
});
