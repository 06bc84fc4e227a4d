/**
 * Resets the connections that a guest still has from an earlier session: before a pause, a fork or a restart of the daemon.
 * A program that only reads from one would otherwise wait for ever.
 *
 * The guest's own tables list them. Each is sent a SYN, which the guest answers with the sequence number that a reset
 * must have, and the gateway resets whatever it does not know. Reading the tables is slow, so a guest keeps a mark that says
 * whether it may have any.
 */
import { isIP } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { Out } from "../guest/batch.ts";
import type { Guest } from "../guest/guest.ts";
import { O } from "../guest/linux.ts";
import { OPTIONAL } from "../guest/system.ts";
import { FAMILIES, NETWORK_FD } from "./guest-side.ts";
import { addressBytes, endpointOf, type Flow, TCP_FLAG, tcpPacket } from "./packets.ts";

const PASSIVE = { passive: true };
/** The last has the connections of containers, once the guest translates addresses. */
const TABLES = ["tcp", "tcp6", "nf_conntrack"];
/** The kernel gives a page of a table at each read. */
const PAGE_BYTES = 4096;
const FIRST_PAGES = 2;
const MAX_PAGES_AT_ONCE = 60;
const MAX_TABLE_PAGES = 4096;
/** A guest can lose a packet, so it is looked at again until none is left. */
const ROUNDS = 5;
const ROUND_MS = 1000;
const OWN = FAMILIES.map(({ own }) => own);

/** Both ends, and a state that is established, or closed by one side. */
const SOCKET = /^ *\d+: ([\dA-F]{8}|[\dA-F]{32}):([\dA-F]{4}) ([\dA-F]{8}|[\dA-F]{32}):([\dA-F]{4}) 0[1458] /;
/** The second pair of addresses is that of replies. */
const TRANSLATED =
  /^ipv[46] +\d+ tcp +6 \d+ (?:ESTABLISHED|FIN_WAIT|CLOSE_WAIT) (?:\S+ ){4,6}src=(\S{7,39}) dst=(\S{7,39}) sport=(\d{1,5}) dport=(\d{1,5}) /;

function flowOf(guest: Buffer, guestPort: number, far: Buffer, farPort: number): Flow[] {
  const [own, other] = [endpointOf(guest, 0).address, endpointOf(far, 0).address];
  if (!OWN.includes(own) || OWN.includes(other) || Math.max(guestPort, farPort) > 0xffff) return [];
  const flow = { guest: addressBytes(own), guestPort, far: addressBytes(other), farPort };
  return flow.guest.length === flow.far.length ? [flow] : [];
}

/** The connections through the card that one line of a table names. */
export function flowsIn(line: string): Flow[] {
  const hex = (text = ""): Buffer => Buffer.from(text, "hex");
  const socket = SOCKET.exec(line);
  if (socket) {
    const [, guest, guestPort, far, farPort] = socket;
    return flowOf(hex(guest).swap32(), hex(guestPort).readUInt16BE(), hex(far).swap32(), hex(farPort).readUInt16BE());
  }
  const [, far = "", guest = "", farPort, guestPort] = TRANSLATED.exec(line) ?? [];
  if (!isIP(far) || !isIP(guest)) return [];
  return flowOf(addressBytes(guest), Number(guestPort), addressBytes(far), Number(farPort));
}

async function* linesOf(guest: Guest, table: string): AsyncGenerator<string[]> {
  const what = "list the sandbox's connections";
  const opened = await guest.run(
    what,
    (batch) => batch.call("openat", [NETWORK_FD.tables, table, O.NONBLOCK], { fd: "session", optional: true }),
    PASSIVE,
  );
  if (!opened.ok) return;
  try {
    let rest = "";
    for (let pages = 0; pages < MAX_TABLE_PAGES; ) {
      const length = Math.min(pages + FIRST_PAGES, MAX_PAGES_AT_ONCE);
      const page = [opened.result, new Out(PAGE_BYTES, { sized: true }), PAGE_BYTES];
      const reads = await guest.run(what, (batch) => Array.from({ length }, () => batch.call("read", page)), PASSIVE);
      const lines = (rest + reads.map(({ output }) => output.toString("latin1")).join("")).split("\n");
      rest = lines.pop()?.slice(0, PAGE_BYTES) ?? "";
      yield lines;
      if (reads.at(-1)?.result === 0) return;
      pages += length;
    }
  } finally {
    guest.close(opened.result);
  }
}

export class LostConnections {
  readonly #guest: Guest;
  #marked: Promise<unknown> | undefined;

  constructor(guest: Guest) {
    this.#guest = guest;
  }

  /** Must resolve before a connection of this session opens. */
  expectSome(): Promise<unknown> {
    this.#marked ??= this.#guest
      .run("note a connection", (batch) => batch.write(NETWORK_FD.mark, "1", OPTIONAL))
      .catch(() => {});
    return this.#marked;
  }

  async resetAll(isOfThisSession: (flow: Flow) => boolean): Promise<void> {
    const guest = this.#guest;
    const mark = await guest.run("look for lost connections", (batch) => batch.read(NETWORK_FD.mark, 1), PASSIVE);
    if (`${mark.output}` !== "1") return;
    for (let round = 0; await this.#challenge(isOfThisSession); round++) {
      if (round === ROUNDS) return;
      await sleep(ROUND_MS, undefined, { ref: false });
    }
    if (!this.#marked)
      await guest.run("forget lost connections", (batch) => batch.write(NETWORK_FD.mark, "0"), PASSIVE);
  }

  /** Resolves to whether there were any. Of all that lies outside a window, a guest that translates addresses passes on only this. */
  async #challenge(isOfThisSession: (flow: Flow) => boolean): Promise<boolean> {
    const header = { sequence: 0, ack: 0, flags: TCP_FLAG.SYN | TCP_FLAG.ACK, window: 0 };
    let found = false;
    for (const table of TABLES) {
      for await (const lines of linesOf(this.#guest, table)) {
        for (const flow of lines.flatMap(flowsIn).filter((each) => !isOfThisSession(each))) {
          this.#guest.channel.card.send(tcpPacket(flow, header));
          found = true;
        }
      }
    }
    return found;
  }
}
