import { expect, test, vi } from 'vitest';
import { reseedRecipe } from '../sandbox/reseed-recipe.js';
import { guestTimeoutMs } from './fixtures.js';
import { ask } from './holder.js';
import { create, debian, openHost } from './sandboxes.js';

/** Counts its draws until its hostname changes, and prints that count and the next draws. */
const restless = `import posix
first, count, draws = posix.uname()[1], 0, []
print("drawing", flush=True)
while len(draws) < 50:
    drawn = posix.urandom(8)
    if posix.uname()[1] == first: count += 1
    else: draws.append(drawn.hex())
print(count, *draws)`;

const idle = `${reseedRecipe.python}
for line in sys.stdin: print(random.random(), flush=True)`;

test("no process draws before its child is reseeded, and the manual's recipe reseeds Python", async () => {
  await using host = await openHost();
  const parent = await create(host, await debian(host));
  await parent.files.write('/etc/vmfork/after-fork', reseedRecipe.hook);
  const waiting = await parent.commands.run(['python3', '-ISc', idle], { background: true, stdin: true });
  await waiting.disconnect();
  await ask(parent, waiting.pid, 'draw');
  const drawing = await parent.commands.run(['python3', '-ISc', restless], { background: true });
  await vi.waitUntil(() => drawing.stdout, { timeout: guestTimeoutMs, interval: 100 });
  await using point = await parent.checkpoint();
  await parent.kill();

  const [counts, draws, floats] = [new Set<string>(), new Set<string>(), new Set<string>()];
  for (let index = 0; index < 2; index++) {
    await using child = await create(host, point);
    const { stdout } = await (await child.commands.connect(drawing.pid)).wait();
    // The first may have been drawn just before the capture, and named after it.
    const [count, , ...own] = stdout.trimEnd().split(' ');
    counts.add(count);
    for (const drawn of own) draws.add(drawn);
    floats.add(await ask(child, waiting.pid, 'draw'));
  }
  // A process that ran at all before its child's renewal would count on, and no two children stop at one count.
  expect([counts.size, draws.size, floats.size]).toEqual([1, 98, 2]);
});
