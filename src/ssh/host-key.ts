/** The SSH host key. It is in the database, so that every node shows the same one. */
import ssh2 from "ssh2";
import type { Db, Store } from "../store/store.ts";

const META_KEY = "sshHostKey";

function read(db: Db): Promise<{ value: string } | undefined> {
  return db.selectFrom("meta").select("value").where("key", "=", META_KEY).executeTakeFirst();
}

/** About one key in 256 starts with a zero byte, which ssh2 drops on writing and then cannot read. */
function generate(): string {
  const key = ssh2.utils.generateKeyPairSync("ed25519").private;
  return ssh2.utils.parseKey(key) instanceof Error ? generate() : key;
}

export async function hostKey(store: Store): Promise<{ privateKey: string; publicKey: string }> {
  const stored = await read(store.db);
  if (!stored) {
    const row = { key: META_KEY, value: generate() };
    await store.write((tx) =>
      tx
        .insertInto("meta")
        .values(row)
        .onConflict((conflict) => conflict.doNothing())
        .execute(),
    );
    return hostKey(store);
  }
  const key = ssh2.utils.parseKey(stored.value);
  if (key instanceof Error) throw key;
  return { privateKey: stored.value, publicKey: `${key.type} ${key.getPublicSSH().toString("base64")}` };
}
