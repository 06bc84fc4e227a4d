import type { AddressBook } from "./address-book.ts";
import type { AddressRule } from "./addresses.ts";
import type { Policy } from "./policy.ts";
import type { Upstream } from "./upstream.ts";

export interface Denial {
  cause: "policy" | "private" | "limit";
  kind: "lookup" | "connection";
  name?: string | undefined;
  address?: string | undefined;
  port?: number;
}

/** What the lookups and connections of one session are judged by. */
export interface Gate {
  hostName: string;
  addresses: AddressRule;
  upstream: Upstream;
  /** As it is at this moment. */
  policy(): Policy;
  book(): Promise<Pick<AddressBook, "namesOf" | "record">>;
  deny(denial: Denial): void;
}
