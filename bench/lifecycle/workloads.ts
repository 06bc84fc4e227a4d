/** Small pieces of real work. Each writes a file, and runs the same in a guest, on the host or under gVisor. */

export interface Workload {
  /** Run once, in an empty directory. */
  prepare: string;
  command: string;
  /** Ends what `prepare` left running. */
  finish?: string;
}

const SERVER = `
const fs = require("fs");
require("http").createServer((request, response) => {
  fs.appendFileSync("requests", request.url + "\\n");
  response.end(JSON.stringify({ bytes: fs.statSync("requests").size }));
}).listen("socket");`;

const REPL = `
import os
held = bytearray(os.urandom(1 << 20)) * 500
while True:
    result = eval(open("ask").read())
    print(result, file=open("history", "a"))
    print(result, file=open("answer", "w"))`;

const STOP = "kill $(cat pid)";
export const WRITE_A_LINE = "echo hi >>log";
export const FIRST_COMMAND = "python3 -V";

export const WORKLOADS: Record<string, Workload> = {
  "A shell line": { prepare: "true", command: WRITE_A_LINE },
  Python: { prepare: "true", command: `python3 -c 'import json; json.dump(list(range(100)), open("out.json", "w"))'` },
  "git commit": {
    prepare: "git init -q . && git config user.name bench && git config user.email bench@localhost",
    command: "date +%N >>file && git add file && git commit -qm step",
  },
  "A Node server's reply": {
    prepare: `node -e '${SERVER}' >/dev/null 2>&1 & echo $! >pid; until [ -S socket ]; do sleep 0.1; done`,
    command: "curl -sf --unix-socket socket localhost/page",
    finish: STOP,
  },
  "A REPL holding 500 MiB": {
    prepare: `mkfifo ask answer; python3 -c '${REPL}' >/dev/null 2>&1 & echo $! >pid`,
    command: "echo 'sum(held[::1 << 20])' >ask; cat answer",
    finish: STOP,
  },
};
