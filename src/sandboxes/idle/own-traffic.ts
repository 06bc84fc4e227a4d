import type { Channel } from "../../guest/channel.ts";
import type { Guest } from "../../guest/guest.ts";
import type { Sandbox } from "../sandbox.ts";

/**
 * The same session, for the connections and lookups that the guest itself begins. They are its work and not a use of it,
 * so with `idleWhen: "unused"` nothing that is sent this way keeps it awake or wakes it.
 */
export function forOwnTraffic(sandbox: Sandbox, guest: Guest): Guest {
  const { channel } = guest;
  const counts = (): boolean => sandbox.row.idleWhen === "quiet";
  const replaced: Partial<Channel> = {
    request: (request, options) => channel.request(request, counts() ? options : { ...options, passive: true }),
    noteUse: () => void (counts() && channel.noteUse()),
  };
  const get = (_: Channel, name: keyof Channel): unknown => {
    const member = replaced[name] ?? channel[name];
    // Its private fields can be reached only through the channel itself.
    return typeof member === "function" ? member.bind(channel) : member;
  };
  return Object.create(guest, { channel: { value: new Proxy(channel, { get }) } });
}
