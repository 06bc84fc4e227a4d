/** The guest's half of its network, set up once in every template. It enforces nothing: the guest may undo it all. */
import { type Batch, ints, longs, Out, type Step } from "../guest/batch.ts";
import type { Guest } from "../guest/guest.ts";
import { AF, GuestError, O, SOCK } from "../guest/linux.ts";
import { keep } from "../guest/system.ts";
import * as netlink from "./netlink.ts";

/** The gateway, and what a guest's /etc/resolv.conf names. It is in a block that no network routes. */
export const NAMESERVER = "192.0.0.1";
export const OWN_ADDRESS = "192.0.0.2";
export const FAMILIES = [
  { own: OWN_ADDRESS, gateway: NAMESERVER },
  { own: "fd74:6f72:706f::2", gateway: "fd74:6f72:706f::1" },
];

/** Saved states rely on these numbers. Only a guest with no card has the first two. */
export const NETWORK_FD = { listener: 48, resolver: 49, addressBook: 50, mark: 53, tables: 54 } as const;

const ETH0 = { name: "eth0", index: 2 };
/** Room for a packet from every connection at once. */
const QUEUE_PACKETS = 16_384;
const SIOCETHTOOL = 0x8946;
const ETHTOOL_SCOALESCE = 0xf;

const SETTINGS = {
  // Without a link-local address or a search for routers, IPv6 sets no timers.
  [`ipv6/conf/${ETH0.name}/addr_gen_mode`]: "1",
  [`ipv6/conf/${ETH0.name}/accept_ra`]: "0",
  // The usual one drops packets that have waited a few milliseconds.
  "core/default_qdisc": "pfifo",
};

/** The driver then frees what it has sent when it next sends, and takes no interrupt for that. */
function stopSendInterrupts(batch: Batch): void {
  const coalescing = Buffer.concat([ints(ETHTOOL_SCOALESCE, 0, 1)], 92);
  const request = Buffer.concat([Buffer.concat([Buffer.from(ETH0.name)], 16), longs(batch.pointer(coalescing))], 40);
  batch.call("ioctl", [batch.call("socket", [AF.INET, SOCK.DGRAM, 0], { fd: "batch" }), SIOCETHTOOL, request]);
}

/** Returns the steps that read the acknowledgements. */
function send(batch: Batch, messages: Buffer[]): Step[] {
  const socket = batch.call("socket", [AF.NETLINK, SOCK.RAW, 0], { fd: "batch" });
  return messages.map((message) => {
    batch.call("write", [socket, message, message.length]);
    return batch.call("read", [socket, new Out(netlink.ACK_BYTES), netlink.ACK_BYTES]);
  });
}

export async function prepareNetwork(guest: Guest): Promise<void> {
  const what = "set up the guest's network";
  const acks = await guest.run(what, (batch) => {
    // In the initial file system, which is memory, and which the root disk then hides.
    keep(batch, batch.open("/address-book", O.RDWR | O.CREAT | O.APPEND), NETWORK_FD.addressBook);
    keep(batch, batch.open("/has-connections", O.RDWR | O.CREAT), NETWORK_FD.mark);
    keep(batch, batch.open("/proc/self/net", O.RDONLY), NETWORK_FD.tables);
    for (const [name, value] of Object.entries(SETTINGS))
      batch.write(batch.open(`/proc/sys/net/${name}`, O.WRONLY), value);
    stopSendInterrupts(batch);
    const { index } = ETH0;
    const routing = FAMILIES.flatMap(({ own, gateway }) => [
      netlink.addAddress(index, own),
      netlink.addDefaultRoute(index, gateway),
    ]);
    return send(batch, [netlink.bringUp(index, QUEUE_PACKETS), ...routing]);
  });
  const failure = acks.map(({ output }) => netlink.resultOfAck(output)).find((result) => result < 0);
  if (failure) throw new GuestError(failure, what);
}
