/**
 * Answers every packet that leaves a guest's card. It holds back the answer to a SYN until the far end has answered, so
 * that `connect` has the outcome that it has on this host.
 */
import type { Guest } from "../guest/guest.ts";
import type { Connection } from "./connection.ts";
import { type Connections, MAX_CONNECTIONS } from "./connections.ts";
import { FAMILIES } from "./guest-side.ts";
import { LostConnections } from "./lost-connections.ts";
import {
  addressBytes,
  echoOf,
  endpointOf,
  type Flow,
  headOf,
  isPing,
  type Packet,
  PROTOCOL,
  parsePacket,
  parseSegment,
  type Refusal,
  resetOf,
  type Segment,
  TCP_FLAG,
  udpData,
  udpPacket,
  unreachable,
} from "./packets.ts";
import { type GuestResolver, MAX_QUERY_BYTES } from "./resolver.ts";
import { Tcp, type Wire } from "./tcp.ts";
import { wireOf } from "./wire.ts";

const DNS_PORT = 53;
/** Queries over UDP that are being answered or wait their turn. More are dropped, and their programs ask again. */
const MAX_QUERIES = 1024;
/** One that the guest has given up may still wait for its agent, and no longer counts as a connection. */
const MAX_DIALS = 2 * MAX_CONNECTIONS;
const LINKS = FAMILIES.map(({ own, gateway }) => ({ own: addressBytes(own), gateway: addressBytes(gateway) }));

interface Attempt {
  /** Of its SYN. */
  sequence: number;
  connection: Connection;
  /** Once the far end has answered. */
  tcp: Tcp | undefined;
}

const keyOf = ({ guestPort, farPort, far }: Flow): string => `${guestPort} ${farPort} ${far.toString("latin1")}`;

export class Gateway {
  readonly #wire: Wire;
  readonly #connections: Connections;
  readonly #resolver: GuestResolver;
  readonly #lost: LostConnections;
  readonly #attempts = new Map<string, Attempt>();
  #queries = 0;
  #dials = 0;

  constructor(guest: Guest, connections: Connections, resolver: GuestResolver) {
    const { channel } = guest;
    this.#wire = wireOf(channel.card, () => channel.noteUse());
    this.#connections = connections;
    this.#resolver = resolver;
    this.#lost = new LostConnections(guest);
  }

  serve(): void {
    this.#wire.card.listen((bytes) => this.#receive(bytes));
    this.#lost.resetAll((flow) => this.#attempts.has(keyOf(flow))).catch(() => {});
  }

  #receive(bytes: Buffer): void {
    const packet = parsePacket(bytes);
    // As on any network, no answer would find its way back to another address.
    const gateway = packet && LINKS.find(({ own }) => own.equals(packet.guest))?.gateway;
    if (!gateway) return;
    const { card } = this.#wire;
    if (packet.protocol === PROTOCOL.tcp) this.#receiveTcp(packet, gateway);
    else if (isPing(packet))
      card.send(gateway.equals(packet.far) ? echoOf(packet) : unreachable(packet, gateway, "filtered"));
    else if (packet.protocol !== PROTOCOL.udp) return;
    else if (packet.farPort === DNS_PORT && gateway.equals(packet.far)) this.#answerQuery(packet);
    else card.send(unreachable(packet, packet.far, "ECONNREFUSED"));
  }

  #answerQuery(packet: Packet): void {
    const query = udpData(packet);
    if (this.#queries >= MAX_QUERIES || query.length > MAX_QUERY_BYTES) return;
    const flow = headOf(packet);
    this.#queries++;
    this.#resolver
      .answer(Buffer.from(query), "udp")
      .then((reply) => {
        this.#wire.card.send(udpPacket(flow, reply));
        this.#wire.noteUse();
      })
      .catch(() => {})
      .finally(() => this.#queries--);
  }

  #receiveTcp(packet: Packet, gateway: Buffer): void {
    const segment = parseSegment(packet);
    if (!segment) return;
    const { SYN, RST, ACK } = TCP_FLAG;
    const key = keyOf(packet);
    const known = this.#attempts.get(key);
    const isSyn = (segment.flags & (SYN | RST | ACK)) === SYN;
    if (isSyn && known?.sequence === segment.sequence) known.tcp?.accept();
    else if (isSyn) {
      // The program has given up on the earlier one.
      known?.connection.reset();
      if (this.#dials === MAX_DIALS) return;
      this.#dials++;
      this.#begin(key, headOf(packet), gateway).finally(() => this.#dials--);
    } else if (known?.tcp && !known.tcp.isClosed) known.tcp.receive(segment);
    else if (!(segment.flags & RST)) this.#wire.card.send(resetOf(packet, segment));
    else if (known && !known.tcp) known.connection.reset();
  }

  /** Any data in the SYN is left for its sender to repeat. */
  async #begin(key: string, packet: Packet, gateway: Buffer): Promise<void> {
    const wire = this.#wire;
    const syn = parseSegment(packet) as Segment;
    const refuse = (refusal: Refusal): void =>
      wire.card.send(refusal === "ECONNREFUSED" ? resetOf(packet, syn) : unreachable(packet, gateway, refusal));
    let isGone = false;
    const connection = this.#connections.add(endpointOf(packet.far, packet.farPort), () => {
      isGone = true;
      attempt.tcp?.reset(false);
      if (this.#attempts.get(key) === attempt) this.#attempts.delete(key);
    });
    if (!connection) return refuse("ECONNREFUSED");
    const attempt: Attempt = { sequence: syn.sequence, connection, tcp: undefined };
    this.#attempts.set(key, attempt);
    const failure = await connection.dial();
    // A denial comes at once, so no program can have fallen asleep waiting for it.
    if (failure === "denied") return refuse("ECONNREFUSED");
    if (!failure) await this.#lost.expectSome();
    if (failure || isGone) refuse(failure ?? "ECONNREFUSED");
    else {
      attempt.tcp = new Tcp(wire, packet, syn, connection);
      attempt.tcp.accept();
    }
    wire.noteUse();
  }
}
