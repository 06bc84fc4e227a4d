/** A BPF `sk_lookup` program that hands every TCP connection bound for the outside to one listener in the guest. */
import ipaddr from "ipaddr.js";
import { type Batch, ints, longs } from "../guest/batch.ts";
import { AF, O } from "../guest/linux.ts";
import { keep } from "../guest/system.ts";

const BPF = { MAP_CREATE: 0, MAP_UPDATE_ELEM: 2, PROG_LOAD: 5, LINK_CREATE: 28 } as const;
const MAP_TYPE_SOCKMAP = 15;
const PROG_TYPE_SK_LOOKUP = 30;
const ATTACH_SK_LOOKUP = 36;
const HELPER = { map_lookup_elem: 1, sk_release: 86, sk_assign: 124 } as const;
const PSEUDO_MAP_FD = 1;
const SK = { DROP: 0, PASS: 1 } as const;
const IPPROTO_TCP = 6;
/** Offsets in `struct bpf_sk_lookup`. "Local" is the destination. */
const FIELD = { family: 8, protocol: 12, remote4: 16, remote6: 20, local4: 40, local6: 44 } as const;
/** `K` takes a constant and `X` a register. Comparisons are of 32 bits. */
const OP = {
  MOV_K: 0xb7,
  MOV_X: 0xbf,
  ADD_K: 0x07,
  AND_K: 0x57,
  LOAD: 0x61,
  STORE_K: 0x62,
  LOAD_WIDE: 0x18,
  JUMP: 0x05,
  IF_EQ_K: 0x16,
  IF_EQ_X: 0x1e,
  IF_NE_K: 0x56,
  IF_NE_X: 0x5e,
  IF_EQ_K_64: 0x15,
  CALL: 0x85,
  EXIT: 0x95,
} as const;
const CONTEXT = 6;
const SOCKET = 7;
const STACK = 10;

/** An offset may be a label. A line that is only a string is one. */
type Line = string | [op: number, to?: number, from?: number, offset?: number | string, constant?: number];

function assemble(lines: Line[]): Buffer {
  const labels = new Map<string, number>();
  const code: Exclude<Line, string>[] = [];
  for (const line of lines) {
    if (typeof line === "string") labels.set(line, code.length);
    else code.push(line);
  }
  const words = code.flatMap(([op, to = 0, from = 0, offset = 0, constant = 0], at) => {
    const distance = typeof offset === "string" ? Number(labels.get(offset)) - at - 1 : offset;
    return [op | (to << 8) | (from << 12) | (distance << 16), constant];
  });
  return ints(...words);
}

function word(address: string): number {
  return Buffer.from(ipaddr.parse(address).toByteArray()).readInt32LE();
}

export interface Steering {
  listener: number;
  /** Free descriptors, to hold the program in place. */
  map: number;
  link: number;
  /** The guest's IPv4 address. */
  own: string;
  nameserver: string;
}

/** A connection to an address that the guest really has comes from that same address, or else is to 127.0.0.0/8. */
function program({ map, own, nameserver }: Steering): Buffer {
  const load = (register: number, field: number): Line => [OP.LOAD, register, CONTEXT, field];
  return assemble([
    [OP.MOV_X, CONTEXT, 1],
    load(4, FIELD.protocol),
    load(2, FIELD.family),
    [OP.IF_EQ_K, 2, 0, "ipv4", AF.INET],
    ...[0, 4, 8, 12].flatMap((at): Line[] => [
      load(2, FIELD.local6 + at),
      load(3, FIELD.remote6 + at),
      [OP.IF_NE_X, 2, 3, "outside"],
    ]),
    [OP.JUMP, 0, 0, "pass"],

    "ipv4",
    load(2, FIELD.local4),
    load(3, FIELD.remote4),
    [OP.IF_EQ_X, 2, 3, "pass"],
    [OP.IF_EQ_K, 2, 0, "pass", word(own)],
    [OP.MOV_X, 3, 2],
    [OP.AND_K, 3, 0, 0, 0xff],
    [OP.IF_EQ_K, 3, 0, "pass", 127],

    "outside",
    [OP.IF_NE_K, 4, 0, "datagram", IPPROTO_TCP],
    [OP.STORE_K, STACK, 0, -4, 0],
    [OP.MOV_X, 2, STACK],
    [OP.ADD_K, 2, 0, 0, -4],
    [OP.LOAD_WIDE, 1, PSEUDO_MAP_FD, 0, map],
    [0],
    [OP.CALL, 0, 0, 0, HELPER.map_lookup_elem],
    [OP.IF_EQ_K_64, 0, 0, "drop", 0],
    [OP.MOV_X, SOCKET, 0],
    [OP.MOV_X, 1, CONTEXT],
    [OP.MOV_X, 2, SOCKET],
    [OP.MOV_K, 3, 0, 0, 0],
    [OP.CALL, 0, 0, 0, HELPER.sk_assign],
    [OP.MOV_X, 1, SOCKET],
    [OP.CALL, 0, 0, 0, HELPER.sk_release],
    "pass",
    [OP.MOV_K, 0, 0, 0, SK.PASS],
    [OP.EXIT],

    // A server in the guest must not get a datagram that was meant for another host.
    "datagram",
    load(2, FIELD.local4),
    [OP.IF_EQ_K, 2, 0, "pass", word(nameserver)],
    load(3, FIELD.remote4),
    [OP.IF_NE_K, 3, 0, "pass", word(own)],
    "drop",
    [OP.MOV_K, 0, 0, 0, SK.DROP],
    [OP.EXIT],
  ]);
}

export function steer(batch: Batch, steering: Steering): void {
  const { listener, map, link } = steering;
  const bpf = (command: number, fd: number | undefined, ...fields: Buffer[]): void => {
    const attributes = Buffer.concat(fields);
    const step = batch.call("bpf", [command, attributes, attributes.length], fd ? { fd: "batch" } : {});
    if (fd) keep(batch, step, fd);
  };
  bpf(BPF.MAP_CREATE, map, ints(MAP_TYPE_SOCKMAP, 4, 8, 1));
  bpf(BPF.MAP_UPDATE_ELEM, undefined, longs(map, batch.pointer(ints(0)), batch.pointer(longs(listener)), 0));

  const code = program(steering);
  const head = [ints(PROG_TYPE_SK_LOOKUP, code.length / 8), longs(batch.pointer(code), batch.pointer("Apache-2.0"))];
  // A structure can only name a descriptor whose number is known. The link takes the program's, and keeps it alive.
  bpf(BPF.PROG_LOAD, link, ...head, Buffer.alloc(44), ints(ATTACH_SK_LOOKUP));
  const namespace = link + 1;
  keep(batch, batch.open("/proc/self/ns/net", O.RDONLY), namespace);
  bpf(BPF.LINK_CREATE, link, ints(link, namespace, ATTACH_SK_LOOKUP, 0));
  batch.call("close", [namespace]);
}
