import { randomBytes } from "node:crypto";
import { setMaxListeners } from "node:events";
import type { Duplex } from "node:stream";
import { messageOf, TorporError } from "../schema/errors.ts";
import { MIB } from "../schema/units.ts";
import { Card } from "./card.ts";
import { encodeFrame, Op, PADDING, type Reply, ReplyParser, type Request } from "./wire.ts";

/** Twice what an honest agent lets wait. */
const MAX_PENDING = 65_536;

/** More than all the connections of a sandbox have under way. An agent that answers without reading would pile up more. */
export const MAX_UNREAD_BYTES = 256 * MIB;

export interface SendOptions {
  /** Cancels a request that is waiting in the guest. */
  signal?: AbortSignal | undefined;
  /** Neither counts as activity nor wakes the sandbox: it waits for something else to. */
  passive?: boolean | undefined;
  /** Part of saving or loading, so it goes ahead of held requests. */
  urgent?: boolean | undefined;
}

/** A connection to an agent's port, and that to the same VM's network card if it has one. */
export type Line = Duplex & { card?: Duplex | undefined };

interface Pending {
  resolve(reply: Reply): void;
  reject(error: unknown): void;
}

/**
 * One session with a guest: requests to its agent, matched to their replies, and the packets of its card.
 *
 * A session can outlast a VM. While it is held, requests queue up and ask for a wake. If the agent answered the last
 * request before the save, no byte is in flight, so the session simply continues on the next VM's socket.
 */
export class Channel {
  /** Called as each request that is not passive is made. Waiting for a reply is not use, so silence lets it sleep. */
  onUse: () => void = () => {};
  readonly card = new Card();
  readonly #ended = new AbortController();
  readonly #pending = new Map<number, Pending>();
  #socket: Duplex | undefined;
  #held: { frames: Uint8Array[]; wanted: boolean } | undefined = { frames: [], wanted: false };
  #nextId = 1;

  constructor() {
    setMaxListeners(0, this.#ended.signal);
  }

  /** Aborts, with the reason, when the session ends. */
  get ended(): AbortSignal {
    return this.#ended.signal;
  }

  /** Whether a held request is waiting for a wake. */
  get wanted(): boolean {
    return this.#held?.wanted ?? false;
  }

  /** Starts the session: the agent drops all that belonged to the last one. `midFrame` if that may have been cut. */
  open(socket: Line, { midFrame }: { midFrame: boolean }): void {
    const nonce = randomBytes(16);
    this.attach(socket, new ReplyParser(nonce));
    if (midFrame) socket.write(PADDING);
    this.#write(encodeFrame(0, { op: Op.reset, body: [nonce] }));
  }

  /** Continues the session on the VM that was loaded from a clean save of it. */
  attach(socket: Line, parser = new ReplyParser()): void {
    this.#socket = socket;
    this.card.plug(socket.card);
    socket.on("data", (chunk: Buffer) => {
      try {
        for (const reply of parser.push(chunk)) this.#settle(reply);
      } catch (error) {
        this.close(new TorporError("guest_error", `The sandbox's agent broke the protocol: ${messageOf(error)}.`));
      }
    });
  }

  /** Lets go of the VM's socket, which is still open. */
  detach(): Duplex | undefined {
    const socket = this.#socket?.removeAllListeners("data");
    this.#socket = undefined;
    return socket;
  }

  hold(): void {
    this.#held ??= { frames: [], wanted: false };
    this.card.hold();
  }

  release(): void {
    const frames = this.#held?.frames ?? [];
    this.#held = undefined;
    for (const frame of frames) this.#write(frame);
    this.card.release();
  }

  /** Counts as a use, and asks for a wake if the session is held. */
  noteUse(): void {
    if (this.#held) this.#held.wanted = true;
    this.onUse();
  }

  close(reason: TorporError): void {
    if (this.ended.aborted) return;
    this.detach()?.destroy();
    this.card.unplug();
    this.#held = undefined;
    this.#ended.abort(reason);
    for (const pending of this.#pending.values()) pending.reject(reason);
    this.#pending.clear();
  }

  async request(request: Request, { signal, passive, urgent }: SendOptions = {}): Promise<Reply> {
    this.ended.throwIfAborted();
    signal?.throwIfAborted();
    if (this.#pending.size >= MAX_PENDING || (this.#socket?.writableLength ?? 0) > MAX_UNREAD_BYTES) {
      this.close(
        new TorporError("guest_error", "The sandbox's agent has left too many requests unread or unanswered."),
      );
      this.ended.throwIfAborted();
    }
    const id = this.#nextId;
    this.#nextId = (id % 0x7fffffff) + 1;
    const frame = encodeFrame(id, request);
    let cancel = (): void => {};
    const answered = new Promise<Reply>((resolve, reject) => {
      // The entry stays after a cancel, since the agent answers every request once.
      this.#pending.set(id, { resolve, reject });
      cancel = () => {
        reject(signal?.reason);
        this.post({ op: Op.cancel, value: id });
      };
    });
    if (this.#held && !urgent) {
      // A copy, since a small Buffer keeps all of its pool for as long as the sandbox sleeps.
      this.#held.frames.push(new Uint8Array(frame));
    } else {
      this.#write(frame);
    }
    if (!passive && !urgent) this.noteUse();
    if (!signal) return answered;
    signal.addEventListener("abort", cancel, { once: true });
    return answered.finally(() => signal.removeEventListener("abort", cancel));
  }

  /** Sends a clean-up request. If it fails the session has ended, which cleans up too. */
  post(request: Request): void {
    this.request(request, { passive: true }).catch(() => {});
  }

  /** Frames of one turn leave in one write, so the guest takes one interrupt for them. */
  #write(frame: Uint8Array): void {
    const socket = this.#socket;
    if (!socket) return;
    if (!socket.writableCorked) {
      socket.cork();
      process.nextTick(() => socket.uncork());
    }
    socket.write(frame);
  }

  #settle(reply: Reply): void {
    const pending = this.#pending.get(reply.id);
    if (!pending) throw new Error("it answered a request that was not made");
    this.#pending.delete(reply.id);
    pending.resolve(reply);
  }
}
