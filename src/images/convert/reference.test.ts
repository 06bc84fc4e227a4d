import fc from "fast-check";
import { expect, test } from "vitest";
import { type ImageReference, parseReference } from "./reference.ts";

const DIGEST = `sha256:${"ab".repeat(32)}`;

test.each([
  ["python:3.12", "docker.io/python:3.12", false],
  [" Docker://Team/App\r\n", "docker.io/team/app:latest", false],
  ["localhost:5000/x:RC1", "localhost:5000/x:RC1", true],
  ["localhost/x", "localhost/x:latest", true],
  [`127.0.0.2:5000/a/b:v1@${DIGEST}`, `127.0.0.2:5000/a/b@${DIGEST}`, true],
  ["127.0.0.1.example.com/x", "127.0.0.1.example.com/x:latest", false],
  ["dir:secrets", "docker.io/dir:secrets", false],
])("%j means %s", (typed, canonical, loopback) => {
  expect(parseReference(typed)).toMatchObject({ canonical, loopback });
});

test.each([
  "",
  "--authfile=/etc/passwd",
  "oci-archive:/etc/passwd",
  "docker-daemon:app:latest",
  "/etc/passwd",
  "../x",
  "example.com/a/../b",
  "two words",
  "app:",
  "app@sha256:abc",
  "a".repeat(600),
  `${"a".repeat(500)}!`,
])("%j is refused", (typed) => {
  expect(() => parseReference(typed)).toThrow(expect.objectContaining({ code: "invalid_request" }));
});

test("a pasted password is not repeated in the refusal", () => {
  const refusal = expect.objectContaining({ message: expect.not.stringContaining("hunter2") });
  expect(() => parseReference("https://me:hunter2@example.com/app")).toThrow(refusal);
});

test("whatever is accepted is a plain registry name that reads back as itself", () => {
  const unit = fc.constantFrom("a", "B", "7", "localhost", "/", ":", ".", "-", "_", " ", "\n", `@${DIGEST}`);
  let accepted = 0;
  const property = fc.property(fc.string({ unit, maxLength: 8 }), (typed) => {
    let reference: ImageReference;
    try {
      reference = parseReference(typed);
    } catch (error) {
      return void expect(error.code).toBe("invalid_request");
    }
    accepted += 1;
    expect(reference.canonical).toMatch(/^[a-z0-9][a-z0-9.:-]*(\/[a-z0-9][\w.-]*)+(:[\w.-]+|@sha256:\w+)$/);
    expect(parseReference(reference.canonical)).toEqual(reference);
  });
  fc.assert(property, { seed: 1, numRuns: 3000 });
  expect(accepted).toBeGreaterThan(100);
});
