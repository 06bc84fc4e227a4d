/**
 * The daemon's end of a guest's network card. QEMU passes Ethernet frames over a socket, each after its length. The card
 * and its gateway have one hardware address, so there is no ARP, and this deals in the IP packets alone.
 */
import type { Duplex } from "node:stream";
import { MIB } from "../schema/units.ts";

export const HARDWARE_ADDRESS = "02:74:6f:72:70:02";
/**
 * A guest pays for each packet, so they are large. Linux writes up to 32 KiB to a Unix socket whole or not at all, so
 * QEMU is never left with half a frame for the next daemon.
 */
export const MTU = 32_000;

const ADDRESSES = Buffer.from(HARDWARE_ADDRESS.replaceAll(":", "").repeat(2), "hex");
const LENGTH_BYTES = 4;
const ETHERNET_BYTES = 14;
const HEAD_BYTES = LENGTH_BYTES + ETHERNET_BYTES;
const ETHER_TYPE = { ipv4: 0x0800, ipv6: 0x86dd } as const;
/** Past this, packets for a guest that takes none are lost, as on any network. */
export const MAX_UNSENT_BYTES = 64 * MIB;
/** What a waiting packet costs besides its bytes. */
const PACKET_OVERHEAD_BYTES = 256;
const NOTHING = Buffer.alloc(0);

/** Like the session that it belongs to, it can outlast a VM. */
export class Card {
  #socket: Duplex | undefined;
  #listener: ((packet: Buffer) => void) | undefined;
  #unparsed: Buffer = NOTHING;
  #unsent: Buffer[] = [];
  #unsentBytes = 0;
  #isHeld = true;
  #isWriting = false;
  #onFree: (() => void) | undefined;

  /** A guest that was saved before machines had a card has none. */
  get exists(): boolean {
    return this.#socket !== undefined;
  }

  get isFull(): boolean {
    return this.#unsentBytes > MAX_UNSENT_BYTES;
  }

  /** The socket is QEMU's for as long as that runs. Its frames wait in it until there is a listener. */
  plug(socket: Duplex | undefined): void {
    this.unplug();
    this.#socket = socket;
    if (this.#listener) socket?.on("data", this.#read).resume();
  }

  unplug(): void {
    if (this.#socket?.off("data", this.#read).listenerCount("data") === 0) this.#socket.pause();
    this.#socket = undefined;
    this.#unparsed = NOTHING;
  }

  /** The packet is untrusted, and shares its memory with others. */
  listen(listener: (packet: Buffer) => void): void {
    this.#listener = listener;
    this.plug(this.#socket);
  }

  hold(): void {
    this.#isHeld = true;
  }

  release(): void {
    this.#isHeld = false;
    this.#write();
  }

  /** Packets that are sent together leave in one write, so the guest takes one interrupt for them. */
  send(packet: Buffer): void {
    if (this.isFull) return;
    if (this.#unsent.length === 0) process.nextTick(() => this.#write());
    this.#unsent.push(packet);
    this.#unsentBytes += packet.length + PACKET_OVERHEAD_BYTES;
  }

  /** Calls back once the guest runs and all that was sent has left. It keeps one callback. */
  whenFree(callback: () => void): void {
    this.#onFree = callback;
    this.#write();
  }

  #write(): void {
    if (this.#isHeld || this.#isWriting || !this.#socket) return;
    if (this.#unsent.length === 0) {
      const onFree = this.#onFree;
      this.#onFree = undefined;
      onFree?.();
      return;
    }
    const frames = Buffer.allocUnsafe(this.#unsent.reduce((sum, { length }) => sum + HEAD_BYTES + length, 0));
    let at = 0;
    for (const packet of this.#unsent) {
      at = frames.writeUInt32BE(ETHERNET_BYTES + packet.length, at);
      at += ADDRESSES.copy(frames, at);
      at = frames.writeUInt16BE(packet.readUInt8(0) >> 4 === 4 ? ETHER_TYPE.ipv4 : ETHER_TYPE.ipv6, at);
      at += packet.copy(frames, at);
    }
    this.#unsent = [];
    this.#unsentBytes = 0;
    this.#isWriting = true;
    this.#socket.write(frames, () => {
      this.#isWriting = false;
      this.#write();
    });
  }

  /** Frames are found by their addresses. That skips those for anyone else, and the rest of one that an earlier session began. */
  readonly #read = (chunk: Buffer): void => {
    const bytes = this.#unparsed.length > 0 ? Buffer.concat([this.#unparsed, chunk]) : chunk;
    let at = 0;
    for (;;) {
      const start = bytes.indexOf(ADDRESSES, at + LENGTH_BYTES);
      at = start < 0 ? Math.max(at, bytes.length - HEAD_BYTES) : start - LENGTH_BYTES;
      if (start < 0) break;
      const length = bytes.readUInt32BE(at);
      if (length <= ETHERNET_BYTES || length > ETHERNET_BYTES + MTU) at++;
      else if (start + length > bytes.length) break;
      else {
        at = start + length;
        this.#listener?.(bytes.subarray(start + ETHERNET_BYTES, at));
      }
    }
    this.#unparsed = at === bytes.length ? NOTHING : Buffer.from(bytes.subarray(at));
  };
}
