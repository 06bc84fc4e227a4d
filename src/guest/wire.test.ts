import fc from "fast-check";
import { expect, test } from "vitest";
import { encodeFrame, MAX_PAYLOAD, ReplyParser } from "./wire.ts";

const seeded = { seed: 1 };
const bytes = fc.uint8Array({ maxLength: 60 }).map((array) => Buffer.from(array));
const replies = fc.array(fc.record({ id: fc.nat(), value: fc.integer(), body: bytes }, { noNullPrototype: true }));
const cuts = fc.array(fc.integer({ min: 1, max: 40 }), { minLength: 1 });
const frameOf = ({ id, value, body }) => encodeFrame(id, { op: 0, value, body: [body] });

function feed(parser, stream, sizes) {
  const parsed = [];
  for (let at = 0, turn = 0; at < stream.length; turn++) {
    const end = at + sizes[turn % sizes.length];
    parsed.push(...parser.push(stream.subarray(at, end)));
    at = end;
  }
  return parsed;
}

test("frames come out as they went in, however the stream is cut", () => {
  const holds = (sent, sizes) =>
    void expect(feed(new ReplyParser(), Buffer.concat(sent.map(frameOf)), sizes)).toEqual(sent);
  fc.assert(fc.property(replies, cuts, holds), seeded);
});

test("what an earlier session left is skipped, up to the nonce", () => {
  const nonce = Buffer.from("0123456789abcdef");
  const holds = (junk, sent, sizes) => {
    const stream = Buffer.concat([junk, nonce.subarray(0, 9), nonce, ...sent.map(frameOf)]);
    expect(feed(new ReplyParser(nonce), stream, sizes)).toEqual(sent);
  };
  fc.assert(fc.property(bytes, replies, cuts, holds), seeded);
});

test("a wrong magic, trailer or length is refused, the length before its bytes come", () => {
  const frame = frameOf({ id: 1, value: 0, body: Buffer.alloc(MAX_PAYLOAD) });
  expect(new ReplyParser().push(frame)).toHaveLength(1);
  const broken = (at) => Buffer.from(frame).fill(0xff, at, at + 1);
  expect(() => new ReplyParser().push(broken(0))).toThrow("header");
  expect(() => new ReplyParser().push(broken(11).subarray(0, 16))).toThrow("header");
  expect(() => new ReplyParser().push(broken(frame.length - 1))).toThrow("trailer");
  expect(() => frameOf({ id: 1, value: 0, body: Buffer.alloc(MAX_PAYLOAD + 1) })).toThrow("does not fit");
});
