/**
 * The server's end of one TCP connection that a guest opened. Its only network is the guest's card, which keeps packets in
 * order and seldom loses one. So it has flow control and retransmission, but no congestion control, selective
 * acknowledgements or timestamps, and it drops what comes out of order.
 *
 * Positions in what it sends count from its SYN, which is 0, and never wrap. Its FIN follows the last byte.
 */
import { randomInt } from "node:crypto";
import { type Card, MTU } from "../guest/card.ts";
import { TorporError } from "../schema/errors.ts";
import { MIB } from "../schema/units.ts";
import { ByteQueue } from "./byte-queue.ts";
import { type EndListener, type GuestEnd, MAX_HELD_BYTES, MIN_READ_BYTES } from "./guest-end.ts";
import {
  type Flow,
  offerOptions,
  parseOffer,
  type Segment,
  TCP_FLAG,
  TCP_IP_BYTES,
  type TcpHeader,
  tcpPacket,
} from "./packets.ts";

const { FIN, SYN, RST, PSH, ACK } = TCP_FLAG;

/** Each direction has a pool. A window is a share of what is left of it, so stalled connections never stop the others. */
const POOL_BYTES = 16 * MIB;
const WINDOW_SHARE = 1 / 32;
const WINDOW_SHIFT = 4;
/** Linux waits rather than send into a window below a segment, so each connection may send one until they hold this much. */
const CROWDED_BYTES = 3 * POOL_BYTES;
/** The guest needs contiguous memory for each segment that it sends, and two pages are always to be had. */
const GUEST_SEGMENT_BYTES = 7500;
const MIN_SEGMENT_BYTES = 536;

/** How often `tick` is called. Something is first sent again after about three, and then after twice as long each time. */
export const TICK_MS = 100;
const FIRST_RETRY_TICKS = 3;
const LAST_RETRY_TICKS = 300;
/** A guest that has answered none of this many, over about five minutes, has lost the connection. */
const MAX_RETRIES = 16;
const DUPLICATES_OF_LOSS = 3;

/** What the connections of one card share. */
export interface Wire {
  card: Card;
  /** What waits for the guest to acknowledge it, and what the guest has sent that has not been passed on. */
  held: { toGuest: number; fromGuest: number };
  /** Counts as traffic, and wakes a sandbox that is suspended. */
  noteUse(): void;
  /** Calls `flush` once all that happens in this turn has happened. */
  flushSoon(tcp: Tcp): void;
  /** Calls `acknowledgeLate` every few milliseconds, until it returns false. */
  acknowledgeSoon(tcp: Tcp): void;
  /** Calls `tick`, while the guest runs, until it returns false. */
  watch(tcp: Tcp): void;
}

/** It is attached once the handshake is over, and refuses that if it has been cut meanwhile. */
type FarEnd = EndListener & { attach(end: GuestEnd): EndListener | undefined };

const shareOf = (heldBytes: number): number => Math.floor((POOL_BYTES - heldBytes) * WINDOW_SHARE);

export class Tcp implements GuestEnd {
  readonly #listener: FarEnd;
  readonly #wire: Wire;
  readonly #flow: Flow;
  readonly #segmentBytes: number;
  /** Undefined if windows are not scaled. */
  readonly #guestShift: number | undefined;
  #isClosed = false;

  readonly #firstSequence = randomInt(2 ** 32);
  /** What the guest has not acknowledged, whether it has been sent or not. */
  readonly #queue = new ByteQueue();
  #acknowledged = 0;
  #sent = 0;
  #dataEnd = 1;
  /** How far the guest has room. */
  #windowEnd = 0;
  #isEnding = false;
  #isStalled = false;
  /** After a loss, how much had been sent. An acknowledgement short of it shows the next gap. */
  #repairEnd = 0;
  #duplicates = 0;
  #ticks = 0;
  #retryTicks = FIRST_RETRY_TICKS;
  #retries = 0;

  /** The sequence number of the guest's next byte. */
  #expected: number;
  #guestHasEnded = false;
  #untaken = 0;
  /** What has come since the guest was last sent anything, and the room that it was told of then. */
  #unanswered = 0;
  #roomTold = 0;
  #mustAcknowledge = false;
  #isLate = false;

  constructor(wire: Wire, flow: Flow, syn: Segment, listener: FarEnd) {
    const { segmentBytes = 0, windowShift } = parseOffer(syn.options);
    this.#wire = wire;
    this.#flow = flow;
    this.#listener = listener;
    this.#segmentBytes = Math.min(Math.max(segmentBytes, MIN_SEGMENT_BYTES), MTU - TCP_IP_BYTES);
    this.#guestShift = windowShift;
    this.#expected = (syn.sequence + 1) >>> 0;
  }

  get isClosed(): boolean {
    return this.#isClosed;
  }

  /** Answers the guest's SYN, the first time or again. */
  accept(): void {
    if (this.#acknowledged > 0 || this.#isClosed) return;
    this.#transmit(0, 1);
    this.#wire.watch(this);
  }

  send(bytes: Buffer): number {
    if (this.#isClosed) return 0;
    const { held } = this.#wire;
    if (held.toGuest > MAX_HELD_BYTES) throw new TorporError("limit_exceeded", "too much is waiting for the guest");
    this.#queue.push(bytes);
    this.#dataEnd += bytes.length;
    held.toGuest += bytes.length;
    this.#sendSoon();
    const room = this.#roomInQueue();
    this.#isStalled = room <= 0;
    return room;
  }

  end(): void {
    if (this.#isClosed) return;
    this.#isEnding = true;
    this.#sendSoon();
  }

  reset(wakes: boolean): void {
    if (this.#isClosed) return;
    this.flush();
    // A reset counts only at the very position that the guest expects. Near it, the guest answers, and gets another.
    for (const at of new Set([this.#sent, this.#acknowledged])) this.#emit(at, RST | ACK);
    this.#free();
    if (wakes) this.#wire.noteUse();
  }

  receive(segment: Segment): void {
    if (this.#isClosed) return;
    this.#retries = 0;
    if (segment.flags & RST) this.#receiveReset(segment);
    if ((segment.flags & (RST | ACK)) !== ACK) return;
    const wasOpen = this.#acknowledged > 0;
    this.#receiveAck(segment);
    if (!wasOpen && this.#acknowledged > 0 && !this.#listener.attach(this)) this.reset(true);
    if (this.#isClosed || this.#acknowledged === 0) return;
    this.#receiveData(segment);
    if (this.#isClosed || !this.#guestHasEnded || this.#acknowledged <= this.#dataEnd) return;
    this.#acknowledge();
    this.#close(true);
  }

  /** Sends all that the guest has room for. */
  flush(): void {
    if (this.#isClosed) return;
    for (let to = this.#reach(this.#sent); to > this.#sent && !this.#wire.card.isFull; to = this.#reach(to))
      this.#transmit(this.#sent, to);
    if (this.#acknowledged < this.#end) this.#wire.watch(this);
    if (this.#mustAcknowledge || this.#unanswered >= 2 * GUEST_SEGMENT_BYTES) this.#acknowledge();
    // An answer may be about to come, and the guest is spared an interrupt if the acknowledgement goes with it.
    else if (this.#unanswered > 0) this.#wire.acknowledgeSoon(this);
  }

  /** Acknowledges what has waited since the last call, and returns whether anything newer waits. */
  acknowledgeLate(): boolean {
    if (this.#isLate) this.#acknowledge();
    this.#isLate = !this.#isClosed && this.#unanswered > 0;
    return this.#isLate;
  }

  /** Returns whether it still waits for the guest. */
  tick(): boolean {
    if (this.#isClosed || this.#acknowledged === this.#end) return false;
    if (++this.#ticks < this.#retryTicks) return true;
    this.#ticks = 0;
    this.#retryTicks = Math.min(2 * this.#retryTicks, LAST_RETRY_TICKS);
    if (++this.#retries > MAX_RETRIES) {
      this.reset(false);
      this.#listener.onClose(false);
    } else if (!this.#repair()) {
      // The guest answers a segment from the past with its window, the news of which may have been lost.
      this.#emit(this.#acknowledged - 1, ACK);
    }
    return true;
  }

  #sendSoon(): void {
    this.#wire.noteUse();
    this.#wire.flushSoon(this);
  }

  #acknowledge(): void {
    if (!this.#isClosed && (this.#mustAcknowledge || this.#unanswered > 0)) this.#emit(this.#sent, ACK);
  }

  get #end(): number {
    return this.#dataEnd + (this.#isEnding ? 1 : 0);
  }

  /** Where a segment that starts at `from` would end. A FIN needs no room. */
  #reach(from: number): number {
    if (this.#acknowledged === 0) return 1;
    const to = Math.min(from + this.#segmentBytes, this.#windowEnd, this.#dataEnd);
    return to === this.#dataEnd ? this.#end : to;
  }

  /** Sends the first segment that has not been acknowledged, if the guest has room for it. */
  #repair(): boolean {
    const to = this.#reach(this.#acknowledged);
    if (to <= this.#acknowledged) return false;
    this.#repairEnd = this.#sent;
    this.#wire.noteUse();
    this.#transmit(this.#acknowledged, to);
    return true;
  }

  #transmit(from: number, to: number): void {
    this.#sent = Math.max(this.#sent, to);
    const flags = from === 0 ? SYN : (to > this.#dataEnd ? FIN : 0) | (to >= this.#dataEnd ? PSH : 0);
    this.#emit(
      from,
      flags | ACK,
      from === 0 ? [] : this.#queue.slice(from - this.#acknowledged, to - this.#acknowledged),
    );
  }

  #emit(at: number, flags: number, data?: Buffer[]): void {
    const isScaled = this.#guestShift !== undefined;
    const shift = isScaled && !(flags & SYN) ? WINDOW_SHIFT : 0;
    const window = Math.min(this.#roomForGuest() >> shift, 0xffff);
    const header: TcpHeader = { sequence: this.#firstSequence + at, ack: this.#expected, flags, window };
    if (flags & SYN) header.options = offerOptions(GUEST_SEGMENT_BYTES, isScaled ? WINDOW_SHIFT : undefined);
    this.#wire.card.send(tcpPacket(this.#flow, header, data));
    this.#roomTold = window << shift;
    this.#unanswered = 0;
    this.#mustAcknowledge = this.#isLate = false;
  }

  #roomInQueue(): number {
    return Math.max(MIN_READ_BYTES, shareOf(this.#wire.held.toGuest)) - this.#queue.length;
  }

  #roomForGuest(): number {
    const { fromGuest } = this.#wire.held;
    const least = fromGuest < CROWDED_BYTES ? 2 * GUEST_SEGMENT_BYTES : MIN_READ_BYTES;
    return Math.max(0, Math.max(least, shareOf(fromGuest)) - this.#untaken);
  }

  /** One from before what has come belongs to an earlier connection, or answers a segment that was sent twice. */
  #receiveReset({ sequence }: Segment): void {
    if (((sequence - this.#expected) | 0) >= (this.#guestHasEnded ? -1 : 0)) this.#close(false);
  }

  #receiveAck({ ack, window, data, flags }: Segment): void {
    const before = this.#acknowledged;
    const now = before + ((ack - this.#firstSequence - before) | 0);
    if (now < Math.max(before, 1) || now > this.#sent) return;
    const windowEnd = now + (window << (this.#guestShift ?? 0));
    const isDuplicate = now === before && now < this.#sent && windowEnd === this.#windowEnd;
    this.#windowEnd = windowEnd;
    this.#acknowledged = now;
    if (this.#reach(this.#sent) > this.#sent) this.#sendSoon();
    if (now === before) {
      if (!isDuplicate || data.length > 0 || flags & FIN) return;
      if (++this.#duplicates === DUPLICATES_OF_LOSS && now > this.#repairEnd) this.#repair();
      return;
    }
    const bytes = Math.min(now, this.#dataEnd) - Math.max(before, 1);
    this.#queue.drop(bytes);
    this.#wire.held.toGuest -= bytes;
    this.#duplicates = this.#ticks = 0;
    this.#retryTicks = FIRST_RETRY_TICKS;
    if (now < this.#repairEnd) this.#transmit(now, Math.min(now + this.#segmentBytes, this.#repairEnd));
    if (!this.#isStalled || this.#roomInQueue() <= 0) return;
    this.#isStalled = false;
    this.#listener.onRoom();
  }

  #receiveData({ sequence, data, flags }: Segment): void {
    const known = (this.#expected - sequence) | 0;
    if (known === 0 && data.length === 0 && !(flags & FIN)) return;
    this.#wire.flushSoon(this);
    if (known < 0 || known > data.length || this.#guestHasEnded) {
      // The guest learns of a gap by counting these. A bare acknowledgement from beyond the gap needs none.
      this.#mustAcknowledge ||= known >= 0 || data.length > 0 || (flags & FIN) > 0;
      if (known < 0) this.#acknowledge();
      return;
    }
    const { held } = this.#wire;
    // Windows shrink as the pool fills, and what was sent into a larger one is still taken.
    const room = held.fromGuest < CROWDED_BYTES ? shareOf(0) - this.#untaken : this.#roomForGuest();
    const bytes = data.subarray(known, known + Math.max(room, 0));
    const isWhole = known + bytes.length === data.length;
    this.#mustAcknowledge ||= known > 0 || !isWhole;
    this.#guestHasEnded = isWhole && (flags & FIN) > 0;
    const count = bytes.length + (this.#guestHasEnded ? 1 : 0);
    this.#expected = (this.#expected + count) >>> 0;
    this.#unanswered += count;
    if (bytes.length > 0) this.#passOn(bytes);
    if (this.#guestHasEnded && !this.#isClosed) this.#listener.onEnd();
  }

  #passOn(bytes: Buffer): void {
    const { length } = bytes;
    this.#countUntaken(length);
    this.#wire.noteUse();
    this.#listener.onData(bytes, () => {
      if (this.#isClosed) return;
      this.#countUntaken(-length);
      // The guest has stopped if the room that it knows of is less than a segment.
      const known = this.#roomTold - this.#unanswered;
      if (known >= GUEST_SEGMENT_BYTES || this.#roomForGuest() <= 2 * known) return;
      this.#mustAcknowledge = true;
      this.#sendSoon();
    });
  }

  #countUntaken(bytes: number): void {
    this.#untaken += bytes;
    this.#wire.held.fromGuest += bytes;
  }

  #close(orderly: boolean): void {
    this.#free();
    this.#listener.onClose(orderly);
  }

  #free(): void {
    this.#isClosed = true;
    this.#countUntaken(-this.#untaken);
    this.#wire.held.toGuest -= this.#queue.length;
    this.#queue.drop(this.#queue.length);
  }
}
