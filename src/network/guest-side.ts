/** The guest's half of its network, set up once in every template. */
import type { Guest } from "../guest/guest.ts";

/** What a guest's /etc/resolv.conf names. */
export const NAMESERVER = "127.0.0.53";

export async function prepareNetwork(_guest: Guest): Promise<void> {}
