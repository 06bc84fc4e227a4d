import { randomInt } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:net";

/** Below the ports that the kernel hands out, with a range for each worker, so nobody else takes one before it is used. */
const FIRST = 20_000 + 2000 * (Number(process.env.VITEST_POOL_ID ?? 0) % 6);
let next = randomInt(2000);

export async function freePort() {
  for (;;) {
    const port = FIRST + (next++ % 2000);
    const server = createServer().listen(port, "127.0.0.1");
    const isFree = await once(server, "listening").catch(() => false);
    if (isFree) return server[Symbol.asyncDispose]().then(() => port);
  }
}
