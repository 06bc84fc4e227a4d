import fc from "fast-check";
import { expect, test } from "vitest";
import { flowsIn } from "./lost-connections.ts";
import { endpointOf, parseOffer, parsePacket, parseSegment, resetOf, TCP_FLAG, udpPacket } from "./packets.ts";

const hex = (text) => Buffer.from(text.replaceAll(" ", ""), "hex");
const TCP = "9c40 0050 ffffffff 00000000 7002 faf0 0000 0000 020405b4 01030307";
const SYNS = [
  hex(`45000030 00004000 40060000 c0000002 c633640b ${TCP}`),
  hex(`60000000 001c 0640 fd746f72706f${"00".repeat(9)}02 20010db8${"00".repeat(11)}11 ${TCP}`),
];
const named = ({ guest, guestPort, far, farPort }) =>
  [endpointOf(guest, guestPort), endpointOf(far, farPort)].flatMap(Object.values).join(" ");

test.each([
  [SYNS[0], "192.0.0.2", "198.51.100.11"],
  [SYNS[1], "fd74:6f72:706f::2", "2001:db8::11"],
])("SYN %# is read, and its reset goes back the way that it came", (bytes, guest, server) => {
  const packet = parsePacket(bytes);
  const syn = parseSegment(packet);
  expect(named(packet)).toBe(`${guest} 40000 ${server} 80`);
  expect(syn).toMatchObject({ flags: TCP_FLAG.SYN, sequence: 2 ** 32 - 1 });
  expect(parseOffer(syn.options)).toEqual({ segmentBytes: 1460, windowShift: 7 });
  const reset = parsePacket(resetOf(packet, syn));
  expect(named(reset)).toBe(`${server} 80 ${guest} 40000`);
  expect(parseSegment(reset)).toMatchObject({ ack: 0, flags: TCP_FLAG.RST | TCP_FLAG.ACK });
});

test("a packet of any length has the checksum that a plain sum of its 16-bit words gives", () => {
  const property = fc.property(
    fc.constantFrom(...SYNS),
    fc.uint8Array({ maxLength: 5000, size: "max" }),
    (syn, data) => {
      const { guest, far, body } = parsePacket(udpPacket(parsePacket(syn), Buffer.from(data)));
      const covered = Buffer.concat([guest, far, body, Buffer.of(0)]);
      let sum = 17 + body.length;
      for (let at = 0; at + 1 < covered.length; at += 2) sum += covered.readUInt16BE(at);
      expect(sum % 0xffff).toBe(0);
    },
  );
  fc.assert(property, { seed: 5, numRuns: 200 });
});

const LINES = {
  "   0: 020000C0:9C40 0B6433C6:0050 01 00000000:00000000": "192.0.0.2 40000 198.51.100.11 80",
  "  12: 0000000000000000FFFF0000020000C0:9C40 0000000000000000FFFF00000B6433C6:0050 08 0":
    "192.0.0.2 40000 198.51.100.11 80",
  "ipv4     2 tcp      6 431999 ESTABLISHED src=172.17.0.2 dst=198.51.100.11 sport=5 dport=80 src=198.51.100.11 dst=192.0.0.2 sport=80 dport=7 [ASSURED]":
    "192.0.0.2 7 198.51.100.11 80",
  // One that is still being made, one on loopback, and one to the guest itself.
  "   1: 020000C0:9C40 0B6433C6:0050 02 00000000:00000000": "",
  "   2: 0100007F:9C40 0100007F:0050 01 00000000:00000000": "",
  "   3: 020000C0:9C40 020000C0:0050 01 00000000:00000000": "",
};

test("a guest's tables give its open connections through the card, and however damaged, only ones that can be answered", () => {
  for (const [line, flow] of Object.entries(LINES)) expect(flowsIn(line).map(named).join()).toBe(flow);
  const edits = fc.array(fc.tuple(fc.nat(), fc.constantFrom(..."09F:.% =", "99999", "")), { maxLength: 4 });
  const property = fc.property(fc.constantFrom(...Object.keys(LINES)), edits, (line, changes) => {
    const letters = [...line];
    for (const [at, letter] of changes) letters[at % line.length] = letter;
    for (const flow of flowsIn(letters.join(""))) expect(parsePacket(udpPacket(flow, Buffer.of()))).toBeDefined();
  });
  fc.assert(property, { seed: 5, numRuns: 2000 });
});
