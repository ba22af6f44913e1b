// The examples that need a bucket or a fleet, on SeaweedFS and PostgreSQL. The VMs are simulated.
import { readFileSync, writeFileSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import { fileURLToPath } from 'node:url';
import { describe, expect, test } from 'vitest';
import { startPostgres, whyNoPostgres } from '#lib/bench/fleet/postgres.js';
import { Bucket } from '#lib/remote/bucket.js';
import { checkRemote } from '#lib/remote/options.js';
import { main } from '../cli/setup.js';
import { atEnd, shared } from '../lifetime.js';
import { skip as whyNoLab } from '../network/lab/lab.js';
import { serve } from '../sandbox/agent/setup.js';
import { startBucket, whyNoBucket } from '../support/bucket.js';
import { lazyBenches, works } from '../vm/setup.js';
import { prepared } from './prepared.js';
import { fragment, runExample } from './run.js';
import { makeStage, stageFile, stageWithImage, startServer, timeoutMs } from './stage.js';

const whyNot = whyNoBucket ?? lazyBenches[0].skip;
const python = process.env.VMFORK_TEST_PYTHON;
const whyNoRay =
  (!process.env.VMFORK_TEST_THOROUGH &&
    `Ray is slow, so it needs VMFORK_TEST_THOROUGH=1, as in CI's step "examples"`) ||
  (!(python && works(python, '-c', 'import ray')) &&
    'VMFORK_TEST_PYTHON does not name a Python that has Ray') ||
  whyNoPostgres ||
  whyNoLab;

describe.skipIf(whyNot)(whyNot ? `skipped: ${whyNot}` : 'on SeaweedFS', { timeout: 2 * timeoutMs }, () => {
  const server = shared(async () => {
    const started = await startBucket();
    atEnd(() => started[Symbol.asyncDispose]());
    return started;
  });
  const envFor = (folder: string) => ({ ...server().env, VMFORK_REMOTE: `${server().url}/${folder}` });

  async function inBucket<Value>(url: string, use: (bucket: Bucket, signal: AbortSignal) => Promise<Value>) {
    const bucket = new Bucket(checkRemote(server().options('', { url })));
    return use(bucket, AbortSignal.timeout(timeoutMs)).finally(() => bucket.close());
  }

  test(`${prepared.push.place} pushes an image that an empty store then starts`, async () => {
    // The first write makes the bucket that the example names.
    await inBucket('s3://bucket', (bucket, signal) => bucket.put('ready', Buffer.alloc(2 ** 16), signal));
    const { printed } = await runExample(await stageWithImage(), prepared.push, { env: server().env });
    expect(printed).toContain('uploadedBytes');

    const start = fragment(`const box = await Sandbox.create(host, 'python');
      await prelude.report((await box.commands.run('echo started')).stdout);`);
    const env = { ...server().env, VMFORK_REMOTE: 's3://bucket/prefix' };
    expect((await runExample(await makeStage(), start, { env })).reports).toEqual(['started\n']);
  });

  test(`${prepared.rehearse.place} runs its command, and stores the pages that the copy touched`, async () => {
    const [stage, env] = [await stageWithImage(), envFor('rehearsed')];
    const log = join(stage.home, 'ran');
    stage.script('python3', `echo "$@" >'${log}'; PATH='${process.env.PATH}' exec python3`);
    await runExample(stage, prepared.rehearse, { env });
    expect(readFileSync(log, 'utf8')).toMatch(/^-c import /);
    const objects = await inBucket(env.VMFORK_REMOTE, (bucket, signal) => bucket.list('layers', signal));
    expect(objects.map(({ key }) => key)).toContainEqual(expect.stringContaining('/start-'));
  });

  const rayTitle = `${prepared.ray.place} sends Ray's tasks to a fleet${whyNoRay ? ` (skipped: ${whyNoRay})` : ''}`;

  test.skipIf(whyNoRay)(rayTitle, async () => {
    const postgres = await startPostgres();
    atEnd(() => postgres[Symbol.asyncDispose]());
    const env = { ...envFor('fleet'), VMFORK_DATABASE: postgres.url };
    const enlist = (stage, name) =>
      startServer(stage, ['--name', name, '--peer-port', '0', '--lease', '3m'], env);
    const publisher = await stageWithImage();
    await enlist(publisher, 'a');
    await publisher.run(process.execPath, [main, 'publish', 'python'], env);
    const variables = await enlist(await makeStage(), 'b');

    // Ray listens on every interface, so it gets a namespace, whose processes all end with it.
    const { port } = new URL(variables.E2B_API_URL);
    const socket = await serve((client) =>
      pipeline(client, connect(Number(port), '127.0.0.1'), client, () => {}),
    );
    const confine = [process.execPath, fileURLToPath(stageFile('loopback-only.js')), socket, port];
    const client = await makeStage();
    // Without this file it asks the clouds' metadata services where it is, even with its statistics off.
    writeFileSync(join(client.home, 'ray_bootstrap_config.yaml'), '{}');
    await runExample(client, prepared.ray, {
      under: ['unshare', '--net', '--pid', '--mount-proc', '--kill-child', ...confine],
      after: 'assert results and results == [f"{n * n}\\n" for n in range(len(results))], results',
      env: {
        ...variables,
        RAY_TMPDIR: client.home,
        RAY_USAGE_STATS_ENABLED: '0',
        // It then has only the loopback address, and does not look for a route out.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER: '0',
        RAY_OVERRIDE_RESOURCES: '{"CPU": 1}',
        RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES: String(2 ** 27),
        // Its defaults are for a machine that does nothing else.
        RAY_memory_monitor_refresh_ms: '0',
        RAY_raylet_start_wait_time_s: '240',
        RAY_worker_register_timeout_seconds: '240',
        RAY_agent_register_timeout_ms: '240000',
      },
    });
  });
});
