import fc from "fast-check";
import { expect, test } from "vitest";
import { EgressPolicy, policyOfLists } from "./network.ts";

const clean = (rule) => EgressPolicy.parse({ allow: [rule] }).allow[0];
const SEEDED = { seed: 5, numRuns: 1000 };

test.each([
  [" Example.COM.\r\n", "example.com"],
  ["*.Example.com:0443", "*.example.com:443"],
  ["bücher.example", "xn--bcher-kva.example"],
  ["_ldap._tcp.example", "_ldap._tcp.example"],
  ["*:443", "*:443"],
  ["192.0.2.1/32", "192.0.2.1"],
  ["192.0.2.77/24:22", "192.0.2.0/24:22"],
  ["2001:DB8:0::1", "2001:db8::1"],
  ["[2001:db8::1]", "2001:db8::1"],
  ["[2001:db8::1]:80", "[2001:db8::1]:80"],
  ["2001:db8::1/32:80", "[2001:db8::/32]:80"],
  ["::/0", "::/0"],
  ["::ffff:192.0.2.1", "192.0.2.1"],
  ["::ffff:c000:200/120", "192.0.2.0/24"],
])("%j is %s", (typed, expected) => {
  expect(clean(typed)).toBe(expected);
});

test.each([
  ["https://example.com", "is a URL"],
  ["example.com/path", "is not a host name"],
  ["a.example, b.example", "is not a host name"],
  ["user@example.com", "is not a host name"],
  [".example.com", "is not a host name"],
  ["[example.com:80]", "not a valid address"],
  ["", "is not a host name"],
  ["0x7f.1", "is not a host name"],
  ["a.*.example", "first label"],
  ["*example.com", "first label"],
  ["example.com:0", "needs a port"],
  ["example.com:65536", "needs a port"],
  ["example.com:http", "needs a port"],
  ["010.0.0.1", "not a valid address"],
  ["10.1", "not a valid address"],
  ["fe80::1%eth0", "not a valid address"],
  ["192.0.2.0/33", "longer than 32"],
])("%j is refused", (typed, reason) => {
  expect(EgressPolicy.safeParse({ deny: [typed] }).error.issues[0].message).toContain(reason);
});

test("cleaning a clean rule changes nothing, so a stored policy always loads", () => {
  const pieces = fc.constantFrom(..."*.:/[]%-_ 019afxÄ。".split(""), "::", "192.0.2.", "ffff", "xn--", "example");
  const typed = fc.oneof(
    fc.array(pieces, { maxLength: 8 }).map((parts) => parts.join("")),
    fc
      .tuple(fc.oneof(fc.ipV4(), fc.ipV6(), fc.domain()), fc.constantFrom("", "/8", "/100", ":80", "/24:80"))
      .map((parts) => parts.join("")),
  );
  const stable = (rule) => {
    const once = EgressPolicy.safeParse({ allow: [rule] }).data;
    if (once) expect(EgressPolicy.parse(once)).toEqual(once);
  };
  fc.assert(fc.property(typed, stable), SEEDED);
});

test("lists that contradict each other, or are too long, are refused", () => {
  const tooMany = Array.from({ length: 1001 }, (_, i) => `h${i}.example`);
  for (const policy of [{ allow: [], deny: [] }, { allow: [], except: [] }, { except: [] }, { allow: tooMany }]) {
    expect(EgressPolicy.safeParse(policy).success).toBe(false);
  }
});

test("two lists of which the first wins become one policy", () => {
  expect(policyOfLists(["A.example"], [])).toEqual({});
  expect(policyOfLists(["A.example"], ["0.0.0.0/0"])).toEqual({ allow: ["a.example"] });
  expect(policyOfLists([], ["192.0.2.0/24"])).toEqual({ deny: ["192.0.2.0/24"] });
  expect(policyOfLists(["192.0.2.1"], ["192.0.2.0/24"])).toEqual({ deny: ["192.0.2.0/24"], except: ["192.0.2.1"] });
  expect(() => policyOfLists(["a b"], [])).toThrow('"a b"');
});
