import { randomBytes } from "node:crypto";
import { expect } from "vitest";

const FILE = "/home/user/mark";
/** For each mark that it is sent, it prints what its memory and its file held, and then keeps the mark in both. */
const PROGRAM = `held=none; echo none > ${FILE}
while read -r mark; do read -r filed < ${FILE}; echo $mark > ${FILE}; echo "$mark $held $filed"; held=$mark; done`;

/** A background command that shows whether a sandbox's memory, files and output have all lived the same history. */
export class Witness {
  constructor(
    public api,
    public id: string,
    public commandId: string,
    public marks: string[] = [],
    /** Marks whose delivery a crash left open. */
    public doubtful = new Set<string>(),
  ) {}

  static async start(api, sandbox = {}) {
    const id = await api.create(sandbox);
    const witness = new Witness(api, id, (await api.background(id, PROGRAM, { openStdin: true })).id);
    await witness.check();
    return witness;
  }

  /** The same history so far, as a fork or snapshot has it. */
  copy(id = this.id) {
    return new Witness(this.api, id, this.commandId, [...this.marks], new Set(this.doubtful));
  }

  /** Adds a mark, and gives every mark that the command has ever printed. */
  async advance() {
    const mark = randomBytes(4).toString("hex");
    const command = `sandboxes/${this.id}/commands/${this.commandId}`;
    this.marks.push(mark);
    this.doubtful.add(mark);
    await this.api.post(`${command}/stdin`, `${mark}\n`);
    this.doubtful.delete(mark);
    let output = "";
    for await (const { data, error } of this.api.events("GET", `${command}/output`)) {
      if (error) throw Object.assign(new Error(), error);
      output += data ?? "";
      if (output.includes(mark) && output.endsWith("\n")) break;
    }
    const seen = output.match(/^\w+/gm) ?? [];
    const unbroken = seen.map((each, i) => `${each} ${seen[i - 1] ?? "none"} ${seen[i - 1] ?? "none"}\n`);
    expect(output).toBe(unbroken.join(""));
    return seen;
  }

  async check() {
    const seen = await this.advance();
    expect(seen).toEqual(this.marks.filter((mark) => seen.includes(mark) || !this.doubtful.has(mark)));
    this.marks = seen;
    this.doubtful.clear();
  }

  /** Reads the file from the disk itself, past the guest's cache. */
  async checkDisk() {
    expect(await this.api.sh(this.id, ["dd", `if=${FILE}`, "iflag=direct", "status=none"])).toBe(this.marks.at(-1));
  }

  sync() {
    return this.api.sh(this.id, ["sync"]);
  }
}
