/** TCP connections inside a guest, as streams. They last through an idle suspend and end with the session. */
import { Duplex } from "node:stream";
import { ints, Out } from "./batch.ts";
import type { Guest } from "./guest.ts";
import { AF, GuestError, isErrno, malformed, POLL, SOCK } from "./linux.ts";

const SOL_SOCKET = 1;
const SO_ERROR = 4;
const SO_LINGER = 13;
const IPPROTO_TCP = 6;
const TCP_NODELAY = 1;
const SHUT_WR = 1;
const READ_BYTES = 192 * 1024;

export class GuestSocket extends Duplex {
  readonly #guest: Guest;
  readonly #fd: number;
  /** Stops a write between its frames, since the descriptor's number is reused once it is closed. */
  readonly #closed = new AbortController();
  readonly #onEnded = (): void => void this.destroy(this.#guest.channel.ended.reason);

  /** Takes over a session descriptor that does not block. */
  constructor(guest: Guest, fd: number) {
    super({ allowHalfOpen: true, highWaterMark: 128 * 1024 });
    this.#guest = guest;
    this.#fd = fd;
    guest.channel.ended.addEventListener("abort", this.#onEnded, { once: true });
  }

  override _read(): void {
    const fd = this.#fd;
    this.#guest
      .run(
        "read from the connection",
        (batch) => batch.call("read", [fd, new Out(READ_BYTES, { sized: true }), READ_BYTES]),
        {
          when: { fd, events: POLL.IN },
        },
      )
      .then(
        ({ output }) => this.push(output.length ? output : null),
        (error: Error) => (isErrno(error, "EAGAIN") && !this.destroyed ? this._read() : this.destroy(error)),
      );
  }

  override _writev(chunks: { chunk: Buffer }[], done: (error?: Error) => void): void {
    const bytes = Buffer.concat(chunks.map(({ chunk }) => chunk));
    this.#guest
      .write("write to the connection", this.#fd, bytes, { signal: this.#closed.signal })
      .then(() => done(), done);
  }

  /** A far end that merely hangs up does not wake a suspended sandbox, which learns of it when it next runs. */
  override _final(done: () => void): void {
    this.#guest
      .run("end the connection", (batch) => batch.call("shutdown", [this.#fd, SHUT_WR], { optional: true }), {
        passive: true,
      })
      .then(() => done(), done);
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.#guest.channel.ended.removeEventListener("abort", this.#onEnded);
    this.#closed.abort();
    if (!this.writableFinished) {
      // A reset, so that the guest does not take what it got for the whole.
      const reset = [this.#fd, SOL_SOCKET, SO_LINGER, ints(1, 0), 8];
      this.#guest
        .run("reset the connection", (batch) => batch.call("setsockopt", reset), { passive: true })
        .catch(() => {});
    }
    this.#guest.close(this.#fd);
    done(error);
  }
}

/** A `sockaddr_in` or `sockaddr_in6`, from an address of 4 or 16 bytes. */
export function socketAddress(address: readonly number[], port: number): Buffer {
  const isV4 = address.length === 4;
  const bytes = Buffer.alloc(isV4 ? 16 : 28);
  bytes.writeUInt16LE(isV4 ? AF.INET : AF.INET6, 0);
  bytes.writeUInt16BE(port, 2);
  bytes.set(address, isV4 ? 4 : 8);
  return bytes;
}

/** Connects to an address as a program in the guest would. */
export async function connect(guest: Guest, address: readonly number[], port: number): Promise<GuestSocket> {
  const what = `connect to port ${port} in the sandbox`;
  const target = socketAddress(address, port);
  const { opened, started } = await guest.run(what, (batch) => {
    const opened = batch.call("socket", [target.readUInt16LE(0), SOCK.STREAM | SOCK.NONBLOCK, 0], { fd: "session" });
    batch.call("setsockopt", [opened, IPPROTO_TCP, TCP_NODELAY, ints(1), 4]);
    return { opened, started: batch.call("connect", [opened, target, target.length], { optional: true }) };
  });
  const fd = opened.result;
  try {
    const EINPROGRESS = -115;
    if (!started.ok && started.result !== EINPROGRESS) throw new GuestError(started.result, what);
    const { output } = await guest.run(
      what,
      (batch) => batch.call("getsockopt", [fd, SOL_SOCKET, SO_ERROR, new Out(4), ints(4)]),
      {
        when: { fd, events: POLL.OUT },
      },
    );
    if (output.length !== 4) throw malformed("result");
    if (output.readInt32LE(0)) throw new GuestError(-output.readInt32LE(0), what);
    return new GuestSocket(guest, fd);
  } catch (error) {
    guest.close(fd);
    throw error;
  }
}
