// Tries several fixes side by side, each in a fork, and keeps the one that passes the most tests.
import { Sandbox } from "torpor";

const tests = `
from leap import is_leap
print(sum(is_leap(year) == leap for year, leap in {2023: False, 2024: True, 1900: False, 2000: True}.items()))
`;
const fixes = [
  "year % 4 == 0",
  "year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)",
  "year % 4 == 0 and year % 100 != 0",
];

const original = await Sandbox.create();
let forks = [];
try {
  // Whatever is slow to prepare is done once, here.
  await original.files.write("score.py", tests);
  forks = await original.fork({ count: fixes.length });

  const scores = await Promise.all(
    forks.map(async (fork, i) => {
      await fork.files.write("leap.py", `def is_leap(year):\n    return ${fixes[i]}\n`);
      const { stdout } = await fork.exec("python3 score.py", { timeoutSecs: 120 });
      return Number(stdout);
    }),
  );
  for (const [i, fix] of fixes.entries()) console.log(`${scores[i]} of 4: ${fix}`);

  const [best] = forks.splice(scores.indexOf(Math.max(...scores)), 1);
  await best.pause();
  console.log(`Kept ${best.id}, paused. Resume it to carry on, or: torpor sandbox delete ${best.id}`);
} finally {
  await Promise.all([original, ...forks].map((sandbox) => sandbox.delete()));
}
