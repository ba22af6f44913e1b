// Plain directories stand in for the overlay's three views. test/linux/rollout.test.ts has a real one.
import { execFileSync } from 'node:child_process';
import { expect, test } from 'vitest';
import { download } from '#lib/sandbox/agent/transfers.js';
import { failure, startAgent } from './setup.js';

async function layerAfter(script) {
  const { root, client } = await startAgent();
  const sh = (text, input) => execFileSync('sh', ['-ec', text], { cwd: root, input, encoding: 'utf8' });
  sh(`mkdir -p before/etc before/gone/deep writes; touch before/same before/old before/gone/deep/file
    cp -a before now; (cd now; ${script}); mkdir writes/upper
    for name in $(ls -A before now | grep -v -e : -e same); do cp -a "now/$name" writes/upper 2>/dev/null || touch "writes/upper/$name"; done`);
  const parts = [];
  for await (const { body } of download(client.session, 'layer', {}, {})) parts.push(body);
  return { sh, tar: Buffer.concat(parts) };
}

test('GNU tar reads back what changed, with a whiteout for the top of what went', async () => {
  const long = 'n'.repeat(200);
  const { sh, tar } = await layerAfter(`rm -r gone old; echo me >etc/hostname; mkdir -p new/${long}; cd new
    head -c 700001 /dev/urandom >${long}/data; ln ${long}/data hard; ln -s ${long}/data soft; mkfifo pipe
    : >empty; chmod 4711 empty; touch -d @86400 empty`);
  const names = [
    'etc',
    '.wh.gone',
    'new',
    'new/empty',
    'new/hard',
    `new/${long}`,
    `new/${long}/data`,
    'new/pipe',
    'new/soft',
    '.wh.old',
  ];
  expect(sh('tar t', tar).trimEnd().split('\n')).toEqual(names);
  const describe = 'find new -printf "%p %y %m %n %s %l %Ts\\n" | sort; cat new/soft | md5sum';
  expect(sh(`mkdir out; cd out; tar xp; ${describe}`, tar)).toBe(sh(`cd now; ${describe}`));
});

test('a file whose name would remove another is refused', async () => {
  expect((await failure(layerAfter('touch .wh.old'))).message).toContain('cannot hold /.wh.old');
});
