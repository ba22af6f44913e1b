import { expect, test } from 'vitest';
import { pull } from '#lib/images/pull.js';
import { Workspace } from '#lib/images/workspace.js';
import { fakeTool } from '../base/fake-tool.js';
import { scratch } from './harness.js';

test.each([
  ['stands still', 1, { maxMiB: 1, stallMs: 100 }, 'TIMEOUT'],
  ['is too large', 2_000_000, { maxMiB: 1 }, 'RESOURCE_LIMIT'],
])('a download that %s is stopped', async (_, bytes, limits, code) => {
  fakeTool('skopeo', `mkdir -p pulled/blobs; head -c ${bytes} /dev/zero >pulled/blobs/one; exec sleep 600`);
  await expect(pull('docker://app:v1', new Workspace(scratch()), limits)).rejects.toMatchObject({ code });
});
