/** Gives every session its way out, under its sandbox's policy. */
import type { Guest } from "../guest/guest.ts";
import { AddressBook } from "../network/address-book.ts";
import { addressRule } from "../network/addresses.ts";
import type { Connections } from "../network/connections.ts";
import { DenialLimit } from "../network/denials.ts";
import type { Gate } from "../network/gate.ts";
import { Policy } from "../network/policy.ts";
import { serveNetwork } from "../network/serve.ts";
import { upstream } from "../network/upstream.ts";
import type { EgressPolicy } from "../schema/network.ts";
import { fromJson, type SandboxRow, toJson } from "../store/tables.ts";
import type { Core, Live } from "./core.ts";
import { recordEvent } from "./events.ts";
import { editSandbox } from "./update.ts";

/** Nothing is read or parsed until the guest first uses the network, so that a resume pays for none of it. */
function gateOf(core: Core, live: Live, guest: Guest, host: Pick<Gate, "addresses" | "upstream">): Gate {
  const denials = new DenialLimit();
  let parsed: { source: SandboxRow["egress"]; policy: Policy } | undefined;
  let book: Promise<AddressBook> | undefined;
  return {
    ...host,
    hostName: live.row.id,
    policy() {
      const source = live.row.egress;
      if (parsed?.source !== source) parsed = { source, policy: new Policy(fromJson(source)) };
      return parsed.policy;
    },
    book() {
      book ??= AddressBook.load(guest);
      return book;
    },
    deny(denial) {
      const detail = denials.admit(denial, core.clock.now());
      if (!detail) return;
      const happening = { type: "egress.denied", cause: denial.cause, detail } as const;
      core.store
        .write((tx) => recordEvent(core, tx, live.row, happening), { durable: false })
        .catch((err: unknown) => core.log.warn({ err, sandbox: live.row.id }, "could not record a denial"));
    },
  };
}

export function watchEgress(core: Core): void {
  const { egressAllowPrivate, dnsServers } = core.settings;
  const host = { addresses: addressRule(egressAllowPrivate), upstream: upstream(dnsServers) };
  const served = new WeakMap<Guest, Connections>();
  core.signals.on("session", (live, guest) => served.set(guest, serveNetwork(guest, gateOf(core, live, guest, host))));
  core.signals.on("event", ({ type, sandboxId }) => {
    const guest = type === "sandbox.updated" && core.live.get(sandboxId)?.guest;
    if (guest) served.get(guest)?.review();
  });
}

/** It holds once this resolves, for open connections too. The sandbox is not woken. */
export function replaceEgress(core: Core, id: string, policy: EgressPolicy): Promise<SandboxRow> {
  return editSandbox(core, id, () => ({ egress: toJson(policy) }));
}
