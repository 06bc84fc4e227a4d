import { once } from "node:events";
import { createServer } from "node:net";
import { Duplex } from "node:stream";
import packet from "dns-packet";
import fc from "fast-check";
import { afterEach, expect, test, vi } from "vitest";
import { addressRule } from "./addresses.ts";
import { Connections, MAX_CONNECTIONS } from "./connections.ts";
import { DenialLimit, MAX_DENIALS_A_MINUTE } from "./denials.ts";
import { Policy } from "./policy.ts";
import { GuestResolver, MAX_LOOKUPS, MAX_QUERY_BYTES } from "./resolver.ts";

function gateWith(more = {}) {
  const denials = [];
  return {
    denials,
    hostName: "sbx",
    addresses: addressRule(["127.0.0.1/32"]),
    policy: () => new Policy({}),
    book: async () => ({ namesOf: () => ({ names: [], proven: [] }), record: async () => {} }),
    deny: (denial) => denials.push(denial),
    ...more,
  };
}

const query = (name) => packet.encode({ id: 7, type: "query", questions: [{ type: "A", name }] });

afterEach(() => vi.useRealTimers());

test("a connection beyond the limit is reset, unless one that the guest closed long ago can go", async () => {
  const accepted = [];
  const server = createServer({ allowHalfOpen: true }, (socket) => accepted.push(socket.on("error", () => {})));
  await once(server.listen({ port: 0, host: "127.0.0.1", backlog: MAX_CONNECTIONS }), "listening");
  const gate = gateWith();
  const connections = new Connections(gate, new GuestResolver(gate));
  const open = () => {
    const inner = new Duplex({ read() {}, write: (_bytes, _encoding, done) => done() });
    connections.take(Object.assign(inner, { wake() {} }), "127.0.0.1", server.address().port);
    return inner;
  };
  const held = Array.from({ length: MAX_CONNECTIONS }, open);
  await expect.poll(() => accepted.length, { timeout: 30_000 }).toBe(MAX_CONNECTIONS);
  held[3].push(null);
  await once(held[3], "end");
  expect(open().destroyed).toBe(true);
  expect(gate.denials).toMatchObject([{ cause: "limit" }]);

  vi.setSystemTime(Date.now() + 61_000);
  held.push(open());
  expect(held.filter(({ destroyed }) => destroyed)).toEqual([held[3]]);
  for (const end of [...held, ...accepted]) end.destroy();
  server.close();
});

test("lookups beyond the limit wait their turn", async () => {
  let [active, most] = [0, 0];
  const upstream = async ({ name }) => {
    most = Math.max(most, ++active);
    await new Promise(setImmediate);
    active--;
    return { rcode: 0, answers: ["11.0.0.1", "10.0.0.1"].map((data) => ({ type: "A", name, data })) };
  };
  const resolver = new GuestResolver(gateWith({ upstream }));
  const replies = await Promise.all(Array.from({ length: 200 }, (_, i) => resolver.answer(query(`h${i}.test`), "udp")));
  expect(most).toBe(MAX_LOOKUPS);
  for (const reply of replies) expect(packet.decode(reply).answers.map(({ data }) => data)).toEqual(["11.0.0.1"]);
});

test("however a query is damaged, only an allowed name goes upstream", async () => {
  const asked = new Set();
  const upstream = async ({ name }) => asked.add(name) && { rcode: 0, answers: [] };
  const resolver = new GuestResolver(gateWith({ upstream, policy: () => new Policy({ allow: ["a.test"] }) }));
  const edits = fc.array(fc.tuple(fc.nat(query("a.test").length - 1), fc.nat(255)), { maxLength: 3 });
  const property = fc.asyncProperty(edits, async (changes) => {
    const message = query("a.test");
    for (const [at, byte] of changes) message[at] = byte;
    await resolver.answer(message, "udp").catch(() => {});
  });
  await fc.assert(property, { seed: 5, numRuns: 2000 });
  expect([...asked]).toEqual(["a.test"]);
});

test("a query that is too long or claims many records is refused before it is decoded", async () => {
  const resolver = new GuestResolver(gateWith());
  const decode = vi.spyOn(packet, "decode");
  const boastful = [6, 8, 10].map((at) => query("localhost").fill(255, at, at + 2));
  for (const message of [...boastful, Buffer.concat([query("localhost")], MAX_QUERY_BYTES + 1)])
    await expect(resolver.answer(message, "tcp")).rejects.toThrow("not a query");
  expect(decode).not.toHaveBeenCalled();
});

test("denials are not repeated, stop at the limit, and are counted when they start again", () => {
  const limit = new DenialLimit();
  const admit = (port, now) => limit.admit({ cause: "policy", kind: "connection", name: undefined, port }, now);
  expect([admit(1, 0), admit(1, 100)]).toStrictEqual([{ kind: "connection", port: 1 }, undefined]);
  const flood = Array.from({ length: MAX_DENIALS_A_MINUTE + 9 }, (_, i) => admit(i + 2, 1000));
  expect(flood.filter(Boolean)).toHaveLength(MAX_DENIALS_A_MINUTE - 1);
  expect(admit(1, 61_000)).toEqual({ kind: "connection", port: 1, omitted: 10 });
});
