import { rmSync } from "node:fs";
import { readdir, rm } from "node:fs/promises";
import type { Logger } from "pino";
import { newId } from "../schema/ids.ts";
import type { Store } from "../store/store.ts";
import type { Blob, Blobs } from "./blobs.ts";

/** Keeps deleting off the path of the call that made a file unwanted. */
const DELAY_MS = 50;
const RETRY_MS = 5000;
const BATCH = 500;

/** Deletes the files that no state in the database names and no operation under way is using. */
export class Collector {
  /** Called with the path of each file that has gone. */
  onRemoved: (path: string) => void = () => {};
  readonly #store: Store;
  readonly #blobs: Blobs;
  readonly #log: Logger;
  readonly #pins = new Map<string, number>();
  readonly #suspects = new Set<string>();
  /** Being looked at right now. A pin, even a brief one, takes a file out of here. */
  readonly #condemned = new Set<string>();
  readonly #reads = new Set<Promise<unknown>>();
  #timer: NodeJS.Timeout | undefined;
  #last: Promise<void> = Promise.resolve();
  #closed = false;

  constructor(store: Store, blobs: Blobs, log: Logger) {
    this.#store = store;
    this.#blobs = blobs;
    this.#log = log;
  }

  /** Keeps the files that are added to the result, until it is disposed. */
  pin(): Disposable & { add(blobs: readonly Pick<Blob, "id">[]): void; newBlob(): string } {
    const mine: string[] = [];
    const add = (blobs: readonly Pick<Blob, "id">[]): void => {
      for (const { id } of blobs) {
        mine.push(id);
        this.#pins.set(id, (this.#pins.get(id) ?? 0) + 1);
        if (this.#condemned.delete(id)) this.#suspects.add(id);
      }
    };
    return {
      add,
      newBlob: () => {
        const id = newId("blb");
        add([{ id }]);
        this.#suspects.add(id);
        return id;
      },
      [Symbol.dispose]: () => {
        for (const id of mine.splice(0)) {
          const pins = (this.#pins.get(id) ?? 1) - 1;
          if (pins) this.#pins.set(id, pins);
          else this.#pins.delete(id);
        }
        this.suspect([]);
      },
    };
  }

  /** Deletes nothing until a read of the database has had the chance to pin the files that it finds. */
  waitFor<T>(read: Promise<T>): Promise<T> {
    this.#reads.add(read);
    return read.finally(() => this.#reads.delete(read));
  }

  /** These may no longer be wanted. */
  suspect(ids: Iterable<string>): void {
    for (const id of ids) this.#suspects.add(id);
    if (this.#closed || this.#suspects.size === 0) return;
    this.#timer ??= setTimeout(() => this.collect(), DELAY_MS).unref();
  }

  /** Deletes a file that is still wanted but can be fetched again, unless an operation is using it. */
  evict(id: string): void {
    if (!this.#pins.has(id)) rmSync(this.#blobs.path(id), { force: true });
  }

  /** Also finds what a crash left behind, and what other nodes have let go of. */
  async sweep(): Promise<void> {
    this.suspect(await readdir(this.#blobs.directory));
    await this.collect();
  }

  /** Never fails: what cannot be deleted now is tried again. Before the database is checked, all waits for `sweep`. */
  collect(): Promise<void> {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    this.#last = this.#last.then(async () => {
      const ids = this.#closed || !this.#store.isChecked ? [] : [...this.#suspects];
      for (let at = 0; at < ids.length; at += BATCH) await this.#removeUnwanted(ids.slice(at, at + BATCH));
    });
    return this.#last;
  }

  async close(): Promise<void> {
    await this.collect();
    this.#closed = true;
    clearTimeout(this.#timer);
  }

  async #removeUnwanted(suspects: string[]): Promise<void> {
    const ids = suspects.filter((id) => !this.#pins.has(id) && this.#suspects.delete(id));
    if (ids.length === 0) return;
    for (const id of ids) this.#condemned.add(id);
    try {
      const wanted = this.#store.db.selectFrom("blobRefs").select("blobId").distinct().where("blobId", "in", ids);
      for (const { blobId } of await wanted.execute()) this.#condemned.delete(blobId);
      // A read that began before the last reference went may be about to pin its files.
      await Promise.allSettled(this.#reads);
      const paths = [...this.#condemned].map((id) => this.#blobs.path(id));
      await Promise.all(paths.map((path) => rm(path, { force: true }).then(() => this.onRemoved(path))));
    } catch (err) {
      this.#log.warn({ err }, "could not delete unused saved state; will retry");
      setTimeout(() => this.suspect(ids), RETRY_MS).unref();
    } finally {
      this.#condemned.clear();
    }
  }
}
