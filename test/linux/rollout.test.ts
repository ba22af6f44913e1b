// A task from its Dockerfile to its episode, on a host and an internet that are namespaces of this test's own.
import * as fs from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { findTool } from '#lib/base/run-tool.js';
import { scratch } from '../images/harness.js';
import { hostAddress, Lab, whyNoLab } from '../network/lab/lab.js';
import { fixtures, runDir } from './fixtures.js';
import { patientBuild, program } from './sandboxes.js';

const dockerfile = `FROM scratch
COPY bin/ /bin/
COPY old /old/
ARG WORD=built
RUN echo $WORD; mv /old/moved /opt; rm /old/removed; ln /opt/file /opt/link; chown 1001 /opt/file; \\
    mkdir /run; chown 1001 /run; sleep 999 &
WORKDIR /srv
COPY --chown=1001 index.html www/
USER 1001
ENTRYPOINT ["httpd", "-f"]
CMD ["-h", "www"]
`;

async function writeContext(): Promise<string> {
  const dir = scratch();
  const files = {
    Dockerfile: dockerfile,
    'index.html': 'hello',
    'old/kept': '',
    'old/removed': '',
    'old/moved/file': '',
  };
  for (const name of ['bin', 'old/moved']) fs.mkdirSync(join(dir, name), { recursive: true });
  for (const [name, text] of Object.entries(files)) fs.writeFileSync(join(dir, name), text, { mode: 0o644 });
  fs.copyFileSync(
    await findTool({ program: 'busybox', debianPackage: 'busybox-static' }),
    join(dir, 'bin/busybox'),
  );
  for (const name of ['sh', 'httpd']) fs.symlinkSync('busybox', join(dir, 'bin', name));
  return dir;
}

const skip = whyNoLab();

test.skipIf(skip)(
  `a Dockerfile's sandbox runs an episode, and forks children without a network${skip ? ` (skipped: ${skip})` : ''}`,
  { tags: ['long'] },
  async () => {
    const [open, denied, closed, allowed] = ['203.0.113.7', '203.0.113.8', '10.9.0.1', '10.9.0.2'];
    await using lab = await Lab.open([open, denied, closed, allowed]);
    await lab.internet.serve(
      'internet',
      ...[open, denied, closed, allowed].map((address) => `${address}:80`),
    );
    await lab.host.serve('host', `${hostAddress}:80`);
    expect(await lab.host.ask(`tcp ${denied}:80`, `tcp ${closed}:80`, `tcp ${hostAddress}:80`)).toEqual(
      ['internet', 'internet', 'host'].map((label) => `${label} ${hostAddress}`),
    );

    const job = {
      realNamespace: fs.readlinkSync('/proc/self/ns/net'),
      dir: join(runDir(), 'store'),
      build: {
        ...{ from: join(await writeContext(), 'Dockerfile'), name: 'task', kernel: fixtures().vmlinux },
        ...{ memoryMiB: 192, diskMiB: 64, start: true, ready: { port: 80 }, ...patientBuild },
      },
      network: { allow: [`${allowed}:80`], deny: [denied] },
      answer: open,
      targets: ['service.test', allowed, denied, closed, hostAddress],
    };
    const seen = JSON.parse(
      await lab.host.run(process.execPath, program('rollout.mjs'), JSON.stringify(job)),
    );
    const reached = `internet ${hostAddress}`;
    const child = { exitCode: 42, servesItsName: true, replies: ['refused', 'refused'] };
    expect(seen).toEqual({
      output: 'built\n',
      variant: { name: 'task@224M-1cpu-net', isReused: true, memoryMiB: 224 },
      files: '1001\n0\n/srv\nwww/index.html 1001 644 1\n/opt/file 1001 644 2\n/opt/link 1001 644 2\nkept',
      service: ['-f', '-h', 'www'],
      setUp: [reached, reached, 'refused', 'refused', 'refused'],
      episode: ['refused', reached, 'refused'],
      timedOut: { code: 'TIMEOUT', stdout: 'partial\n' },
      strategy: 'live',
      children: [child, child],
      afterRollback: ['refused'],
      parent: { page: 'hello', replies: [reached] },
    });
    expect(await lab.traces()).toEqual([]);
  },
);
