import fc from "fast-check";
import { expect, test } from "vitest";
import { parseChildren } from "./files.ts";

const seeded = { seed: 1, numRuns: 300 };
const name = fc
  .uint8Array({ min: 1, minLength: 3, maxLength: 255 })
  .map((bytes) => Buffer.from(bytes.map((byte) => (byte === 0x2f ? 0x2e : byte))));
const children = fc.array(fc.record({ name, isDirectory: fc.boolean() }));

/** A `linux_dirent64`. */
function entry({ name, isDirectory = false }) {
  const bytes = Buffer.alloc((19 + name.length + 8) & ~7);
  bytes.writeUInt16LE(bytes.length, 16);
  bytes[18] = isDirectory ? 4 : 8;
  Buffer.from(name).copy(bytes, 19);
  return bytes;
}

test("a listing gives every name's bytes, without . and ..", () => {
  const holds = (listed) =>
    void expect(parseChildren(Buffer.concat([{ name: "." }, ...listed, { name: ".." }].map(entry)))).toEqual(listed);
  fc.assert(fc.property(children, holds), seeded);
});

test("an empty or overlong name, a slash or an entry of no length is refused", () => {
  for (const bytes of [
    entry({ name: "" }),
    entry({ name: "x".repeat(256) }),
    entry({ name: "../x" }),
    entry({ name: "x" }).fill(0, 16, 18),
  ]) {
    expect(() => parseChildren(bytes)).toThrow("malformed");
  }
});

test("any bytes give safe names, or fail as the guest's fault", () => {
  const holds = (listed, at, value) => {
    const bytes = Buffer.concat([{ name: "..." }, ...listed].map(entry));
    bytes[at % bytes.length] = value;
    let names;
    try {
      names = parseChildren(bytes).map((child) => child.name.toString("latin1"));
    } catch (error) {
      return void expect(error.code).toBe("guest_error");
    }
    for (const text of names) expect(text).not.toMatch(/^\.{0,2}$|[/\0]/);
  };
  fc.assert(fc.property(children, fc.nat(200), fc.constantFrom(0, 1, 0x2e, 0x2f, 0xff), holds), seeded);
});
