// A web server that takes no memory while nobody visits it: a request wakes it, and is then served.
import { get } from "node:http";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { Sandbox } from "torpor";

// Browsers and curl know that every name under .localhost is this machine; Node has to be told.
function visit(url) {
  const { host, hostname } = new URL(url);
  const options = hostname.endsWith(".localhost") ? { hostname: "127.0.0.1", headers: { host } } : {};
  return new Promise((resolve, reject) => get(url, options, (response) => resolve(text(response))).on("error", reject));
}

const sandbox = await Sandbox.create({ autoSuspendSecs: 1 });
try {
  await sandbox.files.write("site/index.html", "Hello from a sandbox");
  const server = await sandbox.commands.start("python3 -u -m http.server 8000", { cwd: "site" });
  for await (const event of server.output()) if (`${event.data}`.includes("Serving HTTP")) break;
  const { url } = await sandbox.ports.open(8000, { public: true });

  while ((await sandbox.refresh()).status !== "PAUSED") await sleep(100);
  console.log(`${url} is asleep`);

  const started = Date.now();
  console.log(`"${await visit(url)}" after ${Date.now() - started} ms`);
} finally {
  await sandbox.delete();
}
