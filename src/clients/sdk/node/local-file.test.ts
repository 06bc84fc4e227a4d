import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, expect, test } from "vitest";
import { read, readText } from "./local-file.ts";

const folder = mkdtempSync(join(tmpdir(), "torpor-local-"));
afterAll(() => rmSync(folder, { recursive: true }));

function saved(content) {
  writeFileSync(join(folder, "cell.py"), content);
  return join(folder, "cell.py");
}

test("a directory in place of a file is refused by its path", () => {
  for (const reader of [read, readText]) expect(() => reader(folder)).toThrow(`${folder} is a directory, not a file.`);
});

test("text loses its byte-order mark, and keeps every other character", () => {
  expect(readText(saved('\uFEFFprint("é\uFFFD")\r\n'))).toBe('print("é\uFFFD")\r\n');
});

test.each(["latin1", "utf16le"])("text saved as %s is refused, not garbled", (encoding) => {
  expect(() => readText(saved(Buffer.from('print("é")', encoding)))).toThrow("cell.py is not UTF-8 text");
});
