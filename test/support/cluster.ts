import { connect, createServer } from "node:net";
import { until } from "./api.ts";
import { SECRET_KEY, TestDaemon } from "./daemon.ts";
import { TestNetwork } from "./netns.ts";
import { Postgres, S3 } from "./servers.ts";

const SERVICES = "198.51.100.1";

/** Daemons in network namespaces of their own, with PostgreSQL and S3 on a further host between them. */
export class TestCluster {
  postgres = new Postgres("127.0.0.1");
  s3 = new S3("127.0.0.1");
  nodes = [];
  database = "";
  network;
  #s3Connections = new Set();
  #s3Reachable = true;

  constructor(public env: Record<string, string> = {}) {}

  async start() {
    [this.network] = await Promise.all([TestNetwork.create(), this.postgres.start(), this.s3.start()]);
    this.database = await this.postgres.createDatabase();
    const services = await this.network.addHost(`${SERVICES}/24`);
    const relay = (port: number, admit = (_socket) => true) => {
      const server = createServer({ noDelay: true }, (near) => {
        if (!admit(near)) return near.destroy();
        const far = connect({ port, host: "127.0.0.1", noDelay: true });
        near.on("error", () => {}).on("close", () => far.destroy());
        far.on("error", () => near.destroy());
        near.pipe(far).pipe(near);
      });
      return services.listen(server, port, SERVICES);
    };
    await relay(this.postgres.port);
    await relay(this.s3.ports[0], (socket) => this.#s3Reachable && this.#s3Connections.add(socket));
    return this;
  }

  setS3Reachable(reachable: boolean) {
    this.#s3Reachable = reachable;
    for (const socket of this.#s3Connections) socket.destroy();
    this.#s3Connections.clear();
  }

  /** A daemon that has not been started, and the settings that make it a node. */
  async addMachine(env: Record<string, string> = {}) {
    const host = await this.network.addHost(`198.51.100.${10 + this.nodes.length}/24`);
    const port = await host.expose();
    const daemon = new TestDaemon({ TORPOR_HOST: "0.0.0.0", TORPOR_PORT: `${port}`, ...env }, host.command);
    const local = (url: string) => url.replace("127.0.0.1", SERVICES);
    const clusterEnv = {
      ...this.s3.env,
      TORPOR_S3_URL: local(this.s3.env.TORPOR_S3_URL),
      TORPOR_DATABASE_URL: local(this.postgres.urlOf(this.database)),
      TORPOR_NODE_URL: `http://${host.address}:${port}`,
      TORPOR_SECRET_KEY: SECRET_KEY,
      ...this.env,
    };
    this.nodes.push(Object.assign(daemon, { host, clusterEnv, startsEmpty: true }));
    return this.nodes.at(-1);
  }

  async join(node) {
    await node.start(node.clusterEnv);
    node.id = (await node.get("nodes")).items.find(({ url }) => url === node.clusterEnv.TORPOR_NODE_URL).id;
    return node;
  }

  query(sql: string, ...values: unknown[]) {
    return this.postgres.query(this.database, sql, values);
  }

  /** Waits until the node has this status, and if that is READY, is answering and has just reported. */
  nodeBecomes({ id }, status: string) {
    return until(async () => {
      const [node] = await this.query(`select status, "seenAt" from nodes where id = $1`, id);
      return node.status === status && (status !== "READY" || Date.now() - Number(node.seenAt) < 2000);
    }, 120_000);
  }

  async destroy() {
    await Promise.all([...this.nodes, this.postgres, this.s3].map((server) => server.destroy()));
    this.network?.destroy();
  }
}

/** Starts a process whose count lives only in its memory. */
export async function startCounter(api, id: string) {
  await api.sh(id, "mkfifo /tmp/ask /tmp/answer");
  await api.background(id, "n=0; while read < /tmp/ask; do n=$((n + 1)); echo $n > /tmp/answer; done");
}

export async function count(api, id: string) {
  return Number(await api.sh(id, "echo > /tmp/ask; read n < /tmp/answer; echo $n"));
}
