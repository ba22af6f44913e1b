// Real guests on a host and an internet that are both namespaces of this test's own.
import { readlinkSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { hostAddress, Lab, whyNoLab } from '../network/lab/lab.js';
import { fixtures, runDir } from './fixtures.js';
import { patientBuild, program } from './sandboxes.js';

const skip = whyNoLab();

test.skipIf(skip)(`a guest and its child use the network${skip ? ` (skipped: ${skip})` : ''}`, async () => {
  const [open, denied, closed, allowed] = ['203.0.113.7', '203.0.113.8', '10.9.0.1', '10.9.0.2'];
  await using lab = await Lab.open([open, denied, closed, allowed]);
  await lab.internet.serve('internet', ...[open, denied, closed, allowed].map((address) => `${address}:80`));
  await lab.host.serve('host', `${hostAddress}:80`);
  expect(await lab.host.ask(`tcp ${denied}:80`, `tcp ${closed}:80`, `tcp ${hostAddress}:80`)).toEqual(
    ['internet', 'internet', 'host'].map((label) => `${label} ${hostAddress}`),
  );

  const job = {
    realNamespace: readlinkSync('/proc/self/ns/net'),
    dir: join(runDir(), 'store'),
    build: {
      from: fixtures().debian,
      ...patientBuild,
      network: { allow: [`${allowed}:80`], deny: [denied] },
    },
    answer: open,
    targets: ['service.test', allowed, denied, closed, hostAddress],
  };
  const seen = JSON.parse(await lab.host.run(process.execPath, program('network.mjs'), JSON.stringify(job)));
  const replies = [`internet ${hostAddress}`, `internet ${hostAddress}`, 'refused', 'refused', 'refused'];
  const guest = { address: '169.254.0.2/30', replies };
  expect(seen).toMatchObject({ strategy: 'live', guests: [guest, guest] });
  expect(seen.guests[0].namespace).not.toBe(seen.guests[1].namespace);
  expect(await lab.traces()).toEqual([]);
});
