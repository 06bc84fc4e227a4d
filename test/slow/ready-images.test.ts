import { createServer } from "node:net";
import { afterAll, beforeAll, expect, test } from "vitest";
import { until } from "../support/api.ts";
import { built } from "../support/builds.ts";
import { AT, Outside } from "../support/outside.ts";

const outside = new Outside();
beforeAll(() => outside.start({}));
afterAll(() => outside.destroy());

test("a ready image's waiting copy runs its check with no network, is billed, and becomes the next sandbox", async () => {
  const { daemon } = outside;
  const heard = [];
  const server = createServer((socket) =>
    socket.on("error", () => {}).on("data", (data) => heard.push(`${data}`.trim())),
  );
  await outside.far.listen(server, 7000);
  const tell = `echo $HOSTNAME >/dev/tcp/${AT.one}/7000`;
  const ready = `echo $HOSTNAME >>/tmp/checks; timeout 1 bash -c '${tell}' || true`;
  await built(daemon, "web", "FROM base", { start: "sleep 1000", ready });
  const warmUps = () =>
    daemon.query("select sandboxId, endedAt - startedAt as ms from ledger where subjectId like 'sbx%:%'");
  const { sandboxId: payer, ms } = await until(() => warmUps()[0]);
  expect(ms).toBeGreaterThan(1000);
  expect((await daemon.sandbox(payer)).image).toBe("web");
  expect((await daemon.get(`usage?sandboxId=${payer}`)).runningSecs).toBeGreaterThan(ms / 1000);

  const id = await daemon.create({ image: "web" });
  const [builder, standby, ...more] = (await daemon.sh(id, "cat /tmp/checks")).split("\n");
  expect([new Set([builder, standby, id]).size, more]).toEqual([3, []]);
  expect(standby).toMatch(/^sbx/);
  const { items } = await daemon.get(`sandboxes/${id}/commands`);
  expect(items.filter(({ command }) => `${command}`.includes("HOSTNAME"))).toEqual([]);
  expect(items).toContainEqual(expect.objectContaining({ tag: "start", running: true }));
  await daemon.sh(id, tell);
  await until(() => heard.includes(id));
  expect(heard).not.toContain(standby);
});
