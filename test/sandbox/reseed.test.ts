// test/linux/randomness.test.ts runs the same recipe in a guest, which has no NumPy.
import { execFileSync, spawnSync } from 'node:child_process';
import { expect, test } from 'vitest';
import { reseedRecipe } from './reseed-recipe.js';

const python = ['python3', '/usr/bin/python3'].find(
  (name) => spawnSync(name, ['-c', 'import numpy']).status === 0,
);

test.skipIf(!python)(
  `the manual's recipe reseeds NumPy${python ? '' : ' (skipped: no Python has NumPy)'}`,
  () => {
    // Equal seeds stand for the state that siblings inherit.
    const script = `${reseedRecipe.python}
import numpy, os
rng = numpy.random.default_rng(1); generators.append(rng); numpy.random.seed(1); random.seed(1)
if sys.argv[1] == "forked": os.kill(os.getpid(), signal.SIGURG)
print(random.random(), numpy.random.random(), rng.random())`;
    const draw = (mode) => execFileSync(python, ['-c', script, mode], { encoding: 'utf8' }).split(' ');
    expect(draw('plain')).toEqual(draw('plain'));
    expect(new Set([...draw('forked'), ...draw('forked')]).size).toBe(6);
  },
);
