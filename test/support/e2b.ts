import { join } from "node:path";
import { pathToFileURL } from "node:url";

/** TEST_E2B_DIR names a folder where another version of the package is installed. */
const folder = process.env.TEST_E2B_DIR;
const entry = folder ? pathToFileURL(join(folder, "node_modules/e2b/dist/index.mjs")).href : "e2b";

export const e2b: typeof import("e2b") = await import(/* @vite-ignore */ entry);

/** The client's defaults are E2B's own hosts, so every address that it knows is replaced. */
export function pointAt({ url, key }: { url: string; key: string }) {
  for (const name of Object.keys(process.env)) if (name.startsWith("E2B_")) delete process.env[name];
  Object.assign(process.env, {
    E2B_API_URL: url,
    E2B_SANDBOX_URL: url,
    E2B_VOLUME_API_URL: url,
    E2B_API_KEY: key,
    E2B_DOMAIN: "sandbox.localhost",
    E2B_VALIDATE_API_KEY: "true",
    E2B_HTTP_VERSION: "1.1",
  });
}

/** Whether the package under test is this version or a later one. */
export function since(version: string) {
  const installed = new e2b.ConnectionConfig().headers["User-Agent"].split("/")[1];
  return installed.localeCompare(version, "en", { numeric: true }) >= 0;
}

/** The error of a call that must fail. */
export function failure(call: Promise<unknown>) {
  return call.then(
    (result) => Promise.reject(new Error(`It succeeded, with ${JSON.stringify(result)}`)),
    (error) => error,
  );
}

export async function all(paginator) {
  const items = [];
  while (paginator.hasNext) items.push(...(await paginator.nextItems()));
  return items;
}

/** One of envd's calls over plain HTTP, for those that only other clients make. */
export async function rpc(sandbox, method: string, body: object, headers = {}) {
  const response = await fetch(`${process.env.E2B_SANDBOX_URL}/${method}`, {
    method: "POST",
    headers: {
      "content-type": "application/json",
      "e2b-sandbox-id": sandbox.sandboxId,
      "x-access-token": sandbox.envdAccessToken,
      ...headers,
    },
    body: JSON.stringify(body),
  });
  return { status: response.status, ...(await response.json()) };
}
