/** The netlink messages that make every address in the world local to the guest, so that a listener can take it. */
import ipaddr from "ipaddr.js";
import { ints } from "../guest/batch.ts";
import { AF } from "../guest/linux.ts";

const RTM = { NEWADDR: 20, NEWROUTE: 24, NEWRULE: 32, DELRULE: 33 } as const;
const NLM_F = { REQUEST: 1, ACK: 4, CREATE: 0x400 } as const;
const IFA_LOCAL = 2;
const IFA_F_NODAD = 2;
const RTA = { OIF: 4, PREFSRC: 7 } as const;
const FRA = { PRIORITY: 6, SUPPRESS_PREFIXLEN: 14, IP_PROTO: 22 } as const;
const FR_ACT = { TO_TABLE: 1, UNREACHABLE: 7 } as const;
const TABLE = { MAIN: 254, LOCAL: 255 } as const;
const RTPROT_STATIC = 4;
const RT_SCOPE_HOST = 254;
const RTN_LOCAL = 2;
const LOOPBACK_INDEX = 1;
const HEADER_BYTES = 16;

type Attributes = Record<number, Uint8Array>;

/** Every fixed part used here is a few single bytes and then one 32-bit field. */
function message(type: number, fixed: number[], last: number, attributes: Attributes): Buffer {
  const parts = Object.entries(attributes).flatMap(([kind, value]) => [
    ints((Number(kind) << 16) | (4 + value.length)),
    value,
    Buffer.alloc(-value.length & 3),
  ]);
  const body = Buffer.concat([Buffer.from(fixed), ints(last), ...parts]);
  const flags = NLM_F.REQUEST | NLM_F.ACK | (type === RTM.DELRULE ? 0 : NLM_F.CREATE);
  return Buffer.concat([ints(HEADER_BYTES + body.length, (flags << 16) | type, 0, 0), body]);
}

/** `own` becomes the guest's address in its family, and the source of all that it sends out. */
export function routingMessages(own: string): Buffer[] {
  const address = Buffer.from(ipaddr.parse(own).toByteArray());
  const [family, icmp] = address.length === 4 ? [AF.INET, 1] : [AF.INET6, 58];
  const rule = (type: number, priority: number, table: number, more: Attributes = {}): Buffer =>
    message(type, [family, 0, 0, 0, table, 0, 0, table ? FR_ACT.TO_TABLE : FR_ACT.UNREACHABLE], 0, {
      [FRA.PRIORITY]: ints(priority),
      ...more,
    });
  return [
    message(RTM.NEWADDR, [family, address.length * 8, IFA_F_NODAD, 0], LOOPBACK_INDEX, { [IFA_LOCAL]: address }),
    message(RTM.NEWROUTE, [family, 0, 0, 0, TABLE.LOCAL, RTPROT_STATIC, RT_SCOPE_HOST, RTN_LOCAL], 0, {
      [RTA.OIF]: ints(LOOPBACK_INDEX),
      [RTA.PREFSRC]: address,
    }),
    // That route is tried last, after the main table, so that bridges and tunnels made in the guest work.
    rule(RTM.NEWRULE, 1, TABLE.LOCAL, { [FRA.SUPPRESS_PREFIXLEN]: ints(0) }),
    rule(RTM.DELRULE, 0, TABLE.LOCAL),
    // Otherwise the guest would answer its own pings to any host, and seem to have reached it.
    rule(RTM.NEWRULE, 40_000, 0, { [FRA.IP_PROTO]: Buffer.of(icmp) }),
    rule(RTM.NEWRULE, 40_001, TABLE.LOCAL),
  ];
}

/** Room for an acknowledgement, which repeats the message if it failed. */
export const ACK_BYTES = 256;

/** Zero, or minus errno. */
export function resultOfAck(ack: Buffer): number {
  return ack.readInt32LE(HEADER_BYTES);
}
