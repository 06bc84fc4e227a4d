import fc from "fast-check";
import { expect, test } from "vitest";
import { findUser, parseTable, resolvePath } from "./users.ts";

const users = {
  passwd: parseTable("# comment\r\napp:x:1234:5678::/home/app:/bin/sh\r\nbroken:x:-1:0\n\n7:x:8:9::\n"),
  group: parseTable("app:x:5678:\ndocker:x:99:other,app\r\n"),
};

test.for([
  ["app", { name: "app", uid: 1234, gid: 5678, groups: [5678, 99], home: "/home/app" }],
  ["1234", { name: "app", uid: 1234 }],
  ["app:docker", { gid: 99, groups: [99] }],
  ["root", { uid: 0, gid: 0, home: "/root" }],
  ["55:66", { name: "55", uid: 55, gid: 66, home: "/" }],
  ["7", { uid: 8 }],
])("finds %s", ([spec, user]) => expect(findUser(users, spec)).toMatchObject(user));

test.for(["ghost", "broken", "-1", "4294967295", "app:ghosts"])("has no %s", (spec) =>
  expect(() => findUser(users, spec)).toThrow(spec.split(":").at(-1)),
);

test("whatever the tables hold, ids are ones that the kernel takes as themselves", () => {
  const field = fc.constantFrom("root", "x", "0", "-1", "4294967295", "1e3", "", "12", "a,root");
  const table = fc
    .array(fc.array(field).map((fields) => fields.join(":")))
    .map((lines) => parseTable(lines.join("\n")));
  const holds = (passwd, group) => {
    const { uid, gid, groups } = findUser({ passwd, group }, "root");
    return [uid, gid, ...groups].every((id) => Number.isInteger(id) && id >= 0 && id < 0xffffffff);
  };
  fc.assert(fc.property(table, table, holds), { seed: 1 });
});

test("paths resolve as in the user's shell", () => {
  const resolve = (workdir) => (path) => resolvePath({ defaults: { workdir } }, { home: "/h" }, path);
  expect(["/a", "~", "~/a", "~a", ".", "./a", ".a", "../a"].map(resolve("/w/"))).toEqual(
    "/a /h /h/a /w/~a /w/ /w/a /w/.a /w/../a".split(" "),
  );
  expect(resolve("")("a")).toBe("/h/a");
});
