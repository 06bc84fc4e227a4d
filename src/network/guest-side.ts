/** The guest's half of its network, set up once in every template. It enforces nothing: the guest may undo it all. */
import ipaddr from "ipaddr.js";
import { type Batch, ints, Out, type Step } from "../guest/batch.ts";
import type { Guest } from "../guest/guest.ts";
import { AF, GuestError, O, SOCK } from "../guest/linux.ts";
import { socketAddress } from "../guest/socket.ts";
import { keep } from "../guest/system.ts";
import { ACK_BYTES, resultOfAck, routingMessages } from "./routes.ts";
import { steer } from "./steering.ts";

/** What a guest's /etc/resolv.conf names. Like the guest's own address, it is in a block that no network routes. */
export const NAMESERVER = "192.0.0.1";
export const OWN_ADDRESS = "192.0.0.2";
const OWN_ADDRESS_6 = "fd74:6f72:706f::2";

/** Saved states rely on these numbers. */
export const NETWORK_FD = { listener: 48, resolver: 49, addressBook: 50, map: 51, link: 52 } as const;

/** Unassigned, and below the ports that programs pick. Connections arrive whatever their port. */
const LISTENER_PORT = 4;
const BACKLOG = 4096;
const SOL_SOCKET = 1;
const SO_REUSEADDR = 2;
const IPPROTO_TCP = 6;
const TCP_NODELAY = 1;

function bound(batch: Batch, type: number, address: string, port: number): Step {
  const local = socketAddress(ipaddr.parse(address).toByteArray(), port);
  const socket = batch.call("socket", [local.readUInt16LE(0), type | SOCK.NONBLOCK, 0], { fd: "batch" });
  // Lets the guest run a DNS server of its own on every address.
  batch.call("setsockopt", [socket, SOL_SOCKET, SO_REUSEADDR, ints(1), 4]);
  batch.call("bind", [socket, local, local.length]);
  return socket;
}

export async function prepareNetwork(guest: Guest): Promise<void> {
  const what = "set up the guest's network";
  for (const message of [OWN_ADDRESS, OWN_ADDRESS_6].flatMap(routingMessages)) {
    const ack = await guest.run(what, (batch) => {
      const netlink = batch.call("socket", [AF.NETLINK, SOCK.RAW, 0], { fd: "batch" });
      batch.call("write", [netlink, message, message.length]);
      return batch.call("read", [netlink, new Out(ACK_BYTES), ACK_BYTES]);
    });
    if (resultOfAck(ack.output) < 0) throw new GuestError(resultOfAck(ack.output), what);
  }
  await guest.run(what, (batch) => {
    const listener = bound(batch, SOCK.STREAM, "::", LISTENER_PORT);
    batch.call("setsockopt", [listener, IPPROTO_TCP, TCP_NODELAY, ints(1), 4]);
    batch.call("listen", [listener, BACKLOG]);
    keep(batch, listener, NETWORK_FD.listener);
    keep(batch, bound(batch, SOCK.DGRAM, NAMESERVER, 53), NETWORK_FD.resolver);
    // In the initial file system, which is memory, and which the root disk then hides.
    keep(batch, batch.open("/address-book", O.RDWR | O.CREAT | O.APPEND), NETWORK_FD.addressBook);
    steer(batch, { ...NETWORK_FD, own: OWN_ADDRESS, nameserver: NAMESERVER });
  });
}
