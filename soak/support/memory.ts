import { expect } from "vitest";

/** Gives each page its own number, and on every line of input prints how many pages are wrong. */
const HOLDER = `
import mmap, sys
pages = int(sys.argv[1]) * 256; memory = mmap.mmap(-1, pages * 4096, mmap.MAP_PRIVATE); words = memoryview(memory).cast("Q")
for page in range(pages): words[page * 512 + page % 512] = page + 1
while True:
    print(sum(words[page * 512 + page % 512] != page + 1 for page in range(pages)), flush=True); input()`;

/** Fills that much of a guest's memory, and gives the function that checks every page of it. */
export async function fillMemory(api, id: string, mebibytes: number) {
  const started = await api.background(id, ["python3", "-c", HOLDER, `${mebibytes}`], { openStdin: true });
  const command = `sandboxes/${id}/commands/${started.id}`;
  let answers = 0;
  async function expectNoneWrong() {
    let output = "";
    answers++;
    for await (const { data = "" } of api.events("GET", `${command}/output`)) {
      output += data;
      if (output.split("\n").length > answers) break;
    }
    expect(output).toBe("0\n".repeat(answers));
  }
  await expectNoneWrong();
  return () => api.post(`${command}/stdin`, "\n").then(expectNoneWrong);
}
