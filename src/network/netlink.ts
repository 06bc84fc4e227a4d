/** The netlink messages that `ip link`, `ip address` and `ip route` would send. */
import { ints } from "../guest/batch.ts";
import { AF } from "../guest/linux.ts";
import { addressBytes } from "./packets.ts";

const RTM = { NEWLINK: 16, NEWADDR: 20, NEWROUTE: 24 } as const;
const NLM_F = { REQUEST: 1, ACK: 4, CREATE: 0x400 } as const;
const IFF = { UP: 1, NOARP: 0x80 } as const;
const IFLA_TXQLEN = 13;
const IFA_LOCAL = 2;
const IFA_F_NODAD = 2;
const RTA = { OIF: 4, GATEWAY: 5 } as const;
const RT_TABLE_MAIN = 254;
const RTPROT_STATIC = 4;
const RT_SCOPE_UNIVERSE = 0;
const RTN_UNICAST = 1;
const HEADER_BYTES = 16;

type Attributes = Record<number, Uint8Array>;

function attributes(all: Attributes): Buffer {
  const parts = Object.entries(all).flatMap(([kind, value]) => [
    ints((Number(kind) << 16) | (4 + value.length)),
    value,
    Buffer.alloc(-value.length & 3),
  ]);
  return Buffer.concat(parts);
}

function message(type: number, ...body: Uint8Array[]): Buffer {
  const flags = NLM_F.REQUEST | NLM_F.ACK | NLM_F.CREATE;
  const bytes = Buffer.concat(body);
  return Buffer.concat([ints(HEADER_BYTES + bytes.length, (flags << 16) | type, 0, 0), bytes]);
}

function parse(address: string): { bytes: Buffer; family: number } {
  const bytes = addressBytes(address);
  return { bytes, family: bytes.length === 4 ? AF.INET : AF.INET6 };
}

/** With no ARP, so that its frames are addressed to its own hardware address. */
export function bringUp(index: number, queuePackets: number): Buffer {
  const flags = IFF.UP | IFF.NOARP;
  return message(RTM.NEWLINK, ints(0, index, flags, flags), attributes({ [IFLA_TXQLEN]: ints(queuePackets) }));
}

/** Its subnet has four addresses. */
export function addAddress(index: number, address: string): Buffer {
  const { bytes, family } = parse(address);
  const fixed = Buffer.of(family, bytes.length * 8 - 2, IFA_F_NODAD, RT_SCOPE_UNIVERSE);
  return message(RTM.NEWADDR, fixed, ints(index), attributes({ [IFA_LOCAL]: bytes }));
}

export function addDefaultRoute(index: number, gateway: string): Buffer {
  const { bytes, family } = parse(gateway);
  const fixed = Buffer.of(family, 0, 0, 0, RT_TABLE_MAIN, RTPROT_STATIC, RT_SCOPE_UNIVERSE, RTN_UNICAST);
  return message(RTM.NEWROUTE, fixed, ints(0), attributes({ [RTA.OIF]: ints(index), [RTA.GATEWAY]: bytes }));
}

/** Room for an acknowledgement, which repeats the message if it failed. */
export const ACK_BYTES = 256;

/** Zero, or minus errno. */
export function resultOfAck(ack: Buffer): number {
  return ack.readInt32LE(HEADER_BYTES);
}
