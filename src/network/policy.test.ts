import { expect, test } from "vitest";
import { Policy } from "./policy.ts";

const permits = (policy, more = {}) =>
  new Policy(policy).permits({ address: "192.0.2.1", port: 443, names: [], proven: [], ...more });
const via = (name) => ({ names: [name], proven: [name] });

test("a wildcard covers every depth below its name, and nothing else", () => {
  const policy = new Policy({ allow: ["*.example.com"] });
  const names = ["a.example.com", "a.b.example.com", "example.com", "badexample.com", "a.example.com.test"];
  expect(names.filter((name) => policy.mayLookUp(name))).toEqual(["a.example.com", "a.b.example.com"]);
});

test("a name allows an address only once the daemon has seen it resolve to it", () => {
  const policy = { allow: ["a.example"] };
  expect(permits(policy, via("a.example"))).toBe(true);
  expect(permits(policy, { names: ["a.example"], claimed: "a.example" })).toBe(false);
  expect(permits(policy, { ...via("a.example"), claimed: "b.example" })).toBe(false);
});

test("an allowed address takes any name, and allows no lookup", () => {
  expect(permits({ allow: ["192.0.2.0/24"] }, { claimed: "b.example" })).toBe(true);
  expect(permits({ allow: ["::/0"] })).toBe(false);
  expect(new Policy({ allow: ["192.0.2.0/24"] }).mayLookUp("a.example")).toBe(false);
});

test("a port narrows a rule, and a name that is denied on one port can still be looked up", () => {
  expect([443, 80].map((port) => permits({ allow: ["*:443"] }, { port }))).toEqual([true, false]);
  const policy = { deny: ["a.example:25"] };
  expect([443, 25].map((port) => permits(policy, { ...via("a.example"), port }))).toEqual([true, false]);
  expect(new Policy(policy).mayLookUp("a.example")).toBe(true);
});

test("an allowed name may be an alias of any other, but an alias does not hide a denied one", () => {
  expect(new Policy({ allow: ["a.example"] }).mayLookUp("a.example", ["cdn.example"])).toBe(true);
  expect(new Policy({ deny: ["cdn.example"] }).mayLookUp("a.example", ["cdn.example"])).toBe(false);
});
