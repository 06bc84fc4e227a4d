/** Reads the IP packets that a guest sends, and writes those that answer them. */
import ipaddr from "ipaddr.js";

export const PROTOCOL = { icmp: 1, tcp: 6, udp: 17, icmp6: 58 } as const;
export const TCP_FLAG = { FIN: 0x01, SYN: 0x02, RST: 0x04, PSH: 0x08, ACK: 0x10 } as const;
const IPV4_BYTES = 20;
const IPV6_BYTES = 40;
const TCP_BYTES = 20;
/** Of the header of UDP or ICMP. */
const SHORT_HEADER_BYTES = 8;
export const TCP_IP_BYTES = IPV6_BYTES + TCP_BYTES;
const FRAGMENT_BITS = 0x3fff;
const HOP_LIMIT = 64;
const CHECKSUM_AT: Record<number, number> = { [PROTOCOL.tcp]: 16, [PROTOCOL.udp]: 6 };
const OPTION = { end: 0, nothing: 1, segmentBytes: 2, windowShift: 3 } as const;
const MAX_WINDOW_SHIFT = 14;
/** The type and code of "destination unreachable" in ICMP, then in ICMPv6. */
const UNREACHABLE = {
  EHOSTUNREACH: [3, 1, 1, 3],
  ENETUNREACH: [3, 0, 1, 0],
  ECONNREFUSED: [3, 3, 1, 4],
  filtered: [3, 13, 1, 1],
} as const;
/** The types of an echo request and of its reply. */
const ECHO: Record<number, [number, number]> = { [PROTOCOL.icmp]: [8, 0], [PROTOCOL.icmp6]: [128, 129] };
/** Enough of a packet for its sender to know it by. */
const QUOTED_BYTES = 128;

/** What `connect` fails with. */
export type Refusal = Exclude<keyof typeof UNREACHABLE, "filtered">;

export interface Endpoint {
  address: string;
  port: number;
}

/** Two addresses of one family, as bytes. */
export interface Addresses {
  guest: Buffer;
  far: Buffer;
}

export interface Flow extends Addresses {
  guestPort: number;
  farPort: number;
}

/** Its ports mean something only in TCP and UDP. */
export interface Packet extends Flow {
  protocol: number;
  whole: Buffer;
  /** What follows the IP header. */
  body: Buffer;
}

export interface TcpHeader {
  sequence: number;
  ack: number;
  flags: number;
  window: number;
  options?: Buffer;
}

export interface Segment extends Required<TcpHeader> {
  data: Buffer;
}

/** What a SYN offers. */
export interface Offer {
  segmentBytes?: number;
  windowShift?: number;
}

export const addressBytes = (address: string): Buffer => Buffer.from(ipaddr.parse(address).toByteArray());

/** An IPv4-mapped address is given as the IPv4 address that it would reach. */
export function endpointOf(bytes: Uint8Array, port: number): Endpoint {
  const address = ipaddr.fromByteArray([...bytes]);
  return {
    address: `${address instanceof ipaddr.IPv6 && address.isIPv4MappedAddress() ? address.toIPv4Address() : address}`,
    port,
  };
}

/** Undefined for a fragment or a packet that is cut short. Checksums are not checked, since the card damages nothing. */
export function parsePacket(bytes: Buffer): Packet | undefined {
  if (bytes.length < IPV4_BYTES + SHORT_HEADER_BYTES) return undefined;
  const first = bytes.readUInt8(0);
  const isV4 = first >> 4 === 4;
  const start = isV4 ? (first & 15) * 4 : IPV6_BYTES;
  const end = isV4 ? bytes.readUInt16BE(2) : IPV6_BYTES + bytes.readUInt16BE(4);
  if (start < IPV4_BYTES || end < start + SHORT_HEADER_BYTES || end > bytes.length) return undefined;
  if (isV4 ? bytes.readUInt16BE(6) & FRAGMENT_BITS : first >> 4 !== 6) return undefined;
  return {
    guest: isV4 ? bytes.subarray(12, 16) : bytes.subarray(8, 24),
    far: isV4 ? bytes.subarray(16, 20) : bytes.subarray(24, 40),
    guestPort: bytes.readUInt16BE(start),
    farPort: bytes.readUInt16BE(start + 2),
    protocol: bytes.readUInt8(isV4 ? 9 : 6),
    whole: bytes,
    body: bytes.subarray(start, end),
  };
}

/** Undefined unless the packet holds a whole TCP header. */
export function parseSegment({ body }: Packet): Segment | undefined {
  const end = ((body[12] ?? 0) >> 4) * 4;
  if (end < TCP_BYTES || end > body.length) return undefined;
  return {
    sequence: body.readUInt32BE(4),
    ack: body.readUInt32BE(8),
    flags: body.readUInt8(13),
    window: body.readUInt16BE(14),
    options: body.subarray(TCP_BYTES, end),
    data: body.subarray(end),
  };
}

export function parseOffer(options: Buffer): Offer {
  const offer: Offer = {};
  for (let at = 0; at + 2 < options.length && options[at] !== OPTION.end; ) {
    const [kind, length] = [options.readUInt8(at), options.readUInt8(at + 1)];
    if (kind === OPTION.segmentBytes && at + 4 <= options.length) offer.segmentBytes = options.readUInt16BE(at + 2);
    if (kind === OPTION.windowShift) offer.windowShift = Math.min(options.readUInt8(at + 2), MAX_WINDOW_SHIFT);
    at += kind === OPTION.nothing ? 1 : Math.max(length, 2);
  }
  return offer;
}

export function offerOptions(segmentBytes: number, windowShift: number | undefined): Buffer {
  const scaling = windowShift === undefined ? [] : [OPTION.nothing, OPTION.windowShift, 3, windowShift];
  return Buffer.of(OPTION.segmentBytes, 4, segmentBytes >> 8, segmentBytes & 0xff, ...scaling);
}

/** The Internet's checksum, taken four bytes at a time and in this machine's byte order. `from` is a multiple of four. */
function writeChecksum(packet: Buffer, at: number, from: number, to: number, initial = 0): void {
  const words = new Uint32Array(packet.buffer, packet.byteOffset + from, (to - from) >> 2);
  let sum = initial;
  for (let i = 0; i < words.length; i++) sum += words[i] as number;
  const rest = (to - from) & 3;
  if (rest) sum += packet.readUIntLE(to - rest, rest);
  packet.writeUInt16LE(0xffff - (sum % 0xffff), at);
}

/** A guest that forwards a packet may have to split it, and tells the pieces of two apart by this. */
let packetId = 0;

/** A packet for the guest. `parts` begin with the protocol's header, whose checksum is filled in. */
function packetOf({ guest, far }: Addresses, protocol: number, parts: Buffer[]): Buffer {
  const isV4 = guest.length === 4;
  const start = isV4 ? IPV4_BYTES : IPV6_BYTES;
  const length = parts.reduce((sum, part) => sum + part.length, 0);
  const packet = Buffer.allocUnsafe(start + length).fill(0, 0, start);
  const addressesAt = start - 2 * guest.length;
  let at = addressesAt;
  for (const part of [far, guest, ...parts]) {
    packet.set(part, at);
    at += part.length;
  }
  if (isV4) {
    packetId = (packetId + 1) & 0xffff;
    packet.writeUInt32BE(0x4500_0000 + packet.length, 0);
    packet.writeUInt16BE(packetId, 4);
    packet.writeUInt16BE((HOP_LIMIT << 8) | protocol, 8);
    writeChecksum(packet, 10, 0, start);
  } else {
    packet[0] = 0x60;
    packet.writeUInt32BE(length * 0x10000 + (protocol << 8) + HOP_LIMIT, 4);
  }
  const checksumAt = start + (CHECKSUM_AT[protocol] ?? 2);
  packet.writeUInt16BE(0, checksumAt);
  // All but ICMP also cover the addresses, the protocol and the length. Multiplying by 256 swaps a number's bytes.
  if (protocol === PROTOCOL.icmp) writeChecksum(packet, checksumAt, start, packet.length);
  else writeChecksum(packet, checksumAt, addressesAt, packet.length, (protocol + length) * 256);
  return packet;
}

function headerOf({ farPort, guestPort }: Flow, bytes: number): Buffer {
  const header = Buffer.allocUnsafe(bytes).fill(0);
  header.writeUInt16BE(guestPort, header.writeUInt16BE(farPort));
  return header;
}

export function tcpPacket(
  flow: Flow,
  { sequence, ack, flags, window, options }: TcpHeader,
  data: Buffer[] = [],
): Buffer {
  const header = headerOf(flow, TCP_BYTES + (options?.length ?? 0));
  header.writeUInt32BE(sequence >>> 0, 4);
  header.writeUInt32BE(ack >>> 0, 8);
  header.writeUInt16BE((header.length << 10) | flags, 12);
  header.writeUInt16BE(window, 14);
  options?.copy(header, TCP_BYTES);
  return packetOf(flow, PROTOCOL.tcp, [header, ...data]);
}

/** What a server answers to a segment of no connection that it has. */
export function resetOf(flow: Flow, { sequence, ack, flags }: TcpHeader): Buffer {
  const { RST, ACK } = TCP_FLAG;
  return flags & ACK
    ? tcpPacket(flow, { sequence: ack, ack: 0, flags: RST, window: 0 })
    : tcpPacket(flow, { sequence: 0, ack: sequence + 1, flags: RST | ACK, window: 0 });
}

export const udpData = ({ body }: Packet): Buffer => body.subarray(SHORT_HEADER_BYTES);

export function udpPacket(flow: Flow, data: Buffer): Buffer {
  const header = headerOf(flow, SHORT_HEADER_BYTES);
  header.writeUInt16BE(header.length + data.length, 4);
  return packetOf(flow, PROTOCOL.udp, [header, data]);
}

/** What the router at the address `from` answers to a packet that it does not pass on. */
export function unreachable({ guest, whole }: Packet, from: Buffer, reason: keyof typeof UNREACHABLE): Buffer {
  const [protocol, at] = guest.length === 4 ? [PROTOCOL.icmp, 0] : [PROTOCOL.icmp6, 2];
  const header = Buffer.of(...UNREACHABLE[reason].slice(at, at + 2), 0, 0, 0, 0, 0, 0);
  return packetOf({ guest, far: from }, protocol, [header, whole.subarray(0, QUOTED_BYTES)]);
}

export const isPing = ({ protocol, body }: Packet): boolean => body[0] === ECHO[protocol]?.[0];

export function echoOf(ping: Packet): Buffer {
  return packetOf(ping, ping.protocol, [Buffer.of(ECHO[ping.protocol]?.[1] ?? 0), ping.body.subarray(1)]);
}

/** Copies what must be kept of a packet, so that all which came with it can be freed. */
export function headOf({ whole, body, guest, far, ...rest }: Packet): Packet {
  const copy = Buffer.from(new Uint8Array(whole.subarray(0, QUOTED_BYTES)).buffer);
  const moved = ({ byteOffset, length }: Buffer): Buffer =>
    copy.subarray(byteOffset - whole.byteOffset).subarray(0, length);
  return { ...rest, whole: copy, body: moved(body), guest: moved(guest), far: moved(far) };
}
