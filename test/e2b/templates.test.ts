// The simulator boots no Linux. So a stand-in answers the daemon's `build`: the real builder, with no guest.
import { execFileSync, spawnSync } from 'node:child_process';
import { readdirSync, readFileSync, symlinkSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { Sandbox, Template, waitForPort } from 'e2b';
import { expect, onTestFinished, test, vi } from 'vitest';
import { abortable, deferred } from '#lib/base/waiting.js';
import { DaemonClient } from '#lib/daemon/client.js';
import { startGateway } from '#lib/e2b/gateway.js';
import { BuildLog } from '#lib/e2b/templates/build-log.js';
import { accountCommand, serviceCommand } from '#lib/e2b/templates/scripts.js';
import { grantUpload } from '#lib/e2b/templates/uploads.js';
import { CommandExitError } from '#lib/sandbox/index.js';
import { simulatedDaemon } from '../daemon/setup.js';
import { buildProject, listing, textOf } from '../images/dockerfiles.js';
import { rootDirectory, scratch } from '../images/harness.js';
import { tarOf, writeFiles } from '../images/samples.js';
import { eventually } from '../sandbox/agent/setup.js';

const [apiKey, secret] = [`e2b_${'1'.repeat(40)}`, 'the secret of this test'];

async function setup() {
  const { dir, client } = await simulatedDaemon();
  const passwd = 'root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n';
  const images = { local: rootDirectory({ 'etc/passwd': passwd }) };
  const [store, builds, standIn] = [scratch(), [], { gate: Promise.resolve(), isQuick: false }];

  async function* build(args, signal) {
    await abortable(standIn.gate, signal);
    const { from, buildArgs, contexts, noCache, name, metadata } = args;
    const guest = ({ argv, label }) => {
      if (argv.at(-1) !== 'false') return [];
      throw new CommandExitError({ exitCode: 1, stdout: '', stderr: 'no luck' }, `The RUN at ${label}`);
    };
    const result = standIn.isQuick
      ? {}
      : await buildProject(dirname(from), { store, buildArgs, contexts, noCache, guest });
    builds.push({ ...result, args });
    for (const message of result.messages ?? []) yield { step: 'dockerfile', message };
    for (const output of ['one li', 'ne\n']) yield { output, stream: 'stdout' };
    // Each build is a snapshot of its own.
    const { vms } = await client.call('restore', { from: 'image' });
    const image = await client.call('snapshot', { vm: vms[0].id, name, metadata });
    await client.call('kill', { vm: vms[0].id });
    yield { image };
  }
  const { events } = DaemonClient.prototype;
  const spy = vi
    .spyOn(DaemonClient.prototype, 'events')
    .mockImplementation(async function (name, args, options) {
      return name === 'build' ? build(args, options.signal) : events.call(this, name, args, options);
    });
  onTestFinished(() => spy.mockRestore());

  const start = () =>
    startGateway({ dir, apiKey, secret, images, logLevel: 'silent' }, { host: '127.0.0.1', port: 0 });
  let gateway = await start();
  onTestFinished(() => gateway.close());
  const url = `http://127.0.0.1:${gateway.port}`;
  const variables = { E2B_API_URL: url, E2B_SANDBOX_URL: url, E2B_API_KEY: apiKey, E2B_DOMAIN: 'localhost' };
  for (const [name, value] of Object.entries(variables)) vi.stubEnv(name, value);
  onTestFinished(() => void vi.unstubAllEnvs());

  const restart = async () => {
    await gateway.close();
    gateway = await start();
    for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL'])
      vi.stubEnv(name, `http://127.0.0.1:${gateway.port}`);
  };
  const api = async (method, path, body) => {
    const headers = { 'x-api-key': apiKey, ...(body && { 'content-type': 'application/json' }) };
    const response = await fetch(process.env.E2B_API_URL + path, {
      method,
      headers,
      body: JSON.stringify(body),
    });
    return { status: response.status, body: await response.json().catch(() => undefined) };
  };
  const ask = async (name = 'raw') => {
    const { templateID, buildID } = (await api('POST', '/v3/templates', { name })).body;
    return {
      templateID,
      buildID,
      start: (body) => api('POST', `/v2/templates/${templateID}/builds/${buildID}`, body),
    };
  };
  const snapshots = async () => (await client.call('listSnapshots', {})).map(({ name }) => name).sort();
  return { dir, client, builds, standIn, restart, api, ask, snapshots };
}

const local = (options) => Template(options).fromImage('local');
const tagsOf = async (name) =>
  Object.fromEntries((await Template.getTags(name)).map(({ tag, buildId }) => [tag, buildId]));
const refusal = (status, message) => ({
  status,
  body: { code: status, message: expect.stringMatching(message) },
});

test('a copy of dir/* keeps its directories, and its links even if they lead nowhere', async () => {
  const { builds } = await setup();
  const fileContextPath = writeFiles(scratch(), { 'app/a.txt': 'a', 'app/deep/b.txt': 'b' });
  symlinkSync('a.txt', join(fileContextPath, 'app/near'));
  symlinkSync(join(fileContextPath, 'app/a.txt'), join(fileContextPath, 'app/far'));
  symlinkSync('missing', join(fileContextPath, 'app/broken'));
  await Template.build(local({ fileContextPath }).copy('app/*', '/srv'), 'app');

  const [file, link] = [expect.stringMatching('^100'), expect.stringMatching('^120')];
  expect(await listing(builds[0])).toMatchObject({
    ...{ 'srv/a.txt': file, 'srv/deep/b.txt': file },
    ...{ 'srv/near': link, 'srv/far': link, 'srv/broken': link },
  });
});

test("the SDK's steps become an image, with their text unchanged", async () => {
  const { builds } = await setup();
  const fileContextPath = writeFiles(scratch(), { 'app/a b.txt': 'a', 'app/deep/b.py': 'b', "it's $X": 'c' });
  symlinkSync('/etc/passwd', join(fileContextPath, 'app/link'));
  const awkward = 'a "b" \'c\' \\ $(d) `e` <<EOF\nFROM /etc\n# $ \\';
  const template = local({ fileContextPath })
    .setEnvs({ TEXT: awkward, APP: '/srv/app', PATH: '/opt/bin:$PATH' })
    .copy("it's $X", '.')
    .setWorkdir('$APP')
    .copy('app', '.', { user: 'root', mode: 0o700 })
    .copy('app/**/*.py', '/py/')
    .runCmd(awkward, { user: 'root' })
    .runCmd('id')
    .setStartCmd('serve', waitForPort(8000));
  const logs = [];
  const info = await Template.build(template, 'app', {
    memoryMB: 256,
    onBuildLogs: (entry) => logs.push(entry.message),
  });

  const [built] = builds;
  expect(built.args).toMatchObject({
    ...{ name: `app:${info.buildId}`, memoryMiB: 256, start: serviceCommand('serve'), ready: { port: 8000 } },
    metadata: { e2b: { user: 'user', cwd: '/srv/app', templateID: info.templateId } },
  });
  expect(built.config).toMatchObject({ user: 'user', workdir: '/srv/app' });
  expect(built.config.env).toEqual(
    expect.arrayContaining([`TEXT=${awkward}`, expect.stringMatching('^PATH=/opt/bin:/usr/local/sbin:')]),
  );
  expect(built.runs.slice(1).map(({ argv, files }) => [argv.at(-1), files.config.user])).toEqual([
    [awkward, 'root'],
    ['id', 'user'],
  ]);
  expect(await listing(built)).toMatchObject({
    "home/user/it's $X": expect.stringMatching(' 1000/1000'),
    'srv/app/a b.txt': '100700 0/0',
    'srv/app/link': '120777 0/0',
    'py/deep/b.py': expect.stringMatching(' 1000/1000'),
  });
  expect(await textOf(built, '/srv/app/deep/b.py')).toBe('b');
  expect(logs).toEqual(expect.arrayContaining(['[base] FROM local', '[7] RUN id', 'one line']));

  logs.length = 0;
  await Template.build(template, 'app', { onBuildLogs: (entry) => logs.push(entry.message) });
  expect(builds[1].runs).toEqual([]);
  expect(logs).toEqual(
    expect.arrayContaining(['[7] RUN id (cached)', expect.stringMatching('Skipping upload')]),
  );
});

test('a template starts from another, and skipCache reruns what follows it', async () => {
  const { builds } = await setup();
  const fileContextPath = writeFiles(scratch(), { file: 'from the parent' });
  await Template.build(local({ fileContextPath }).copy('file', '/').runCmd('one').setUser('root'), 'parent');
  const child = () => Template().fromTemplate('parent').runCmd('two');
  await Template.build(child().runCmd('three'), 'child');
  await Template.build(child().skipCache().runCmd('three'), 'child');
  expect(builds.slice(1).map(({ runs }) => runs.map(({ argv }) => argv.at(-1)))).toEqual([
    ['two', 'three'],
    ['three'],
  ]);
  expect(await textOf(builds[2], '/file')).toBe('from the parent');
  expect(builds[2].args.metadata.e2b.user).toBe('root');
  await expect(Template.build(Template().fromTemplate('image'), 'x')).rejects.toThrow(/400.*Use fromImage/);
});

test('a failed build names its step, and leaves no template', async () => {
  const { snapshots } = await setup();
  const info = await Template.buildInBackground(local().runCmd('true').runCmd('false'), 'bad');
  await eventually(async () => (await Template.getBuildStatus(info)).status).toBe('error');
  expect((await Template.getBuildStatus(info)).reason).toMatchObject({
    step: '2',
    message: 'RUN false: The RUN failed with exit status 1.\nno luck',
  });
  expect([await Template.exists('bad'), await tagsOf('bad'), await snapshots()]).toEqual([
    false,
    {},
    ['image'],
  ]);
});

test('tags move once a build is ready, and deleting a template deletes its images', async () => {
  const { standIn, api, client, snapshots } = await setup();
  standIn.isQuick = true;
  const first = await Template.build(local(), 'app', { tags: ['default', 'v1'] });
  const gate = deferred();
  standIn.gate = gate.promise;
  const second = await Template.buildInBackground(local(), 'app', { tags: ['default', 'v2'] });
  expect(await tagsOf('app')).toEqual({ default: first.buildId, v1: first.buildId, v2: second.buildId });
  expect(await Template.exists('app:v2')).toBe(false);
  await expect(Sandbox.create(`app:${second.buildId}`)).rejects.toThrow(
    /does not exist. Its build has not ended/,
  );
  gate.resolve();
  await eventually(() => Template.exists('app:v2')).toBe(true);

  expect(await Template.assignTags('app:v1', 'old')).toEqual({ buildId: first.buildId, tags: ['old'] });
  await Template.removeTags('app', 'v1');
  expect(await tagsOf(first.templateId)).toEqual({
    old: first.buildId,
    default: second.buildId,
    v2: second.buildId,
  });
  for (const [name, { buildId }] of [
    ['app', second],
    ['app:old', first],
    [`app:${first.buildId}`, first],
  ]) {
    const box = await Sandbox.create(name);
    const { from } = (await client.call('listVms', {})).at(-1);
    expect(from).toBe((await client.call('getSnapshot', { snapshot: `app:${buildId}` })).id);
    await box.kill();
  }
  expect((await api('GET', '/v2/templates')).body).toMatchObject([{ names: ['app'], buildCount: 2 }]);
  expect((await api('GET', '/templates/app/builds?tags=old')).body).toMatchObject([
    { buildID: first.buildId },
  ]);

  await client.call('nameSnapshot', {
    snapshot: `app:${first.buildId}`,
    name: `app:${first.buildId}@256M-1cpu`,
  });
  expect((await api('DELETE', '/templates/app')).status).toBe(204);
  expect(await snapshots()).toEqual(['image']);
  expect(await api('DELETE', '/templates/app')).toEqual(refusal(404, 'does not exist'));
});

test('any snapshot is a template, and a missing base says how to build one', async () => {
  const { api, client, snapshots } = await setup();
  const { id } = await client.call('getSnapshot', { snapshot: 'image' });
  const names = ['image', 'image:default', id, 'image:v1', 'other'];
  expect(await Promise.all(names.map((name) => Template.exists(name)))).toEqual([
    true,
    true,
    true,
    false,
    false,
  ]);
  await expect(Sandbox.create()).rejects.toThrow(/"base" does not exist.*Template\.build/);
  expect((await api('DELETE', '/templates/image%3Adefault')).status).toBe(204);
  expect(await snapshots()).toEqual([]);
});

test('a restart keeps finished templates and their logs, and fails the build that was running', async () => {
  const { dir, standIn, restart } = await setup();
  standIn.isQuick = true;
  const kept = await Template.build(local(), 'kept:v1');
  standIn.gate = deferred().promise;
  const cut = await Template.buildInBackground(local(), 'cut');
  const record = join(dir, 'gateway/templates', cut.templateId, 'template.json');
  const asAfterACrash = readFileSync(record, 'utf8');
  expect(asAfterACrash).toContain('"building"');
  const failed = { status: 'error', reason: { message: expect.stringMatching('stopped during this build') } };
  await restart();
  expect(await Template.getBuildStatus(cut)).toMatchObject(failed);
  writeFiles(dirname(record), { 'template.json': asAfterACrash });
  await restart();
  expect(await Template.getBuildStatus(cut)).toMatchObject(failed);

  expect(await Template.exists('kept:v1')).toBe(true);
  const { logEntries } = await Template.getBuildStatus(kept);
  const rest = await Template.getBuildStatus(kept, { logsOffset: logEntries.length - 1 });
  expect(rest.logEntries.map(({ message }) => message)).toEqual(['The template is ready']);
});

test('the queue is bounded, and a build starts once', async () => {
  const { standIn, api, ask } = await setup();
  standIn.gate = deferred().promise;
  const [twice, late] = [await ask(), await ask()];
  const answers = await Promise.all([twice, twice].map(({ start }) => start({ fromImage: 'local' })));
  expect(answers.map(({ status }) => status).sort()).toEqual([202, 409]);
  await Promise.all(Array.from({ length: 65 }, async () => (await ask()).start({ fromImage: 'local' })));
  const full = refusal(429, 'maximum number of concurrent');
  expect(await late.start({ fromImage: 'local' })).toEqual(full);
  expect(await api('POST', '/v3/templates', { name: 'more' })).toEqual(full);
  expect((await api('DELETE', '/templates/raw')).status).toBe(204);
  expect((await api('POST', '/v3/templates', { name: 'more' })).status).toBe(202);
});

test("no request names a file of the host's, and what is malformed or not offered is refused", async () => {
  const { api, ask, builds } = await setup();
  const { start } = await ask();
  const root = rootDirectory({});
  for (const fromImage of [root, './x', '../x', 'local\nFROM /', 'local AS x', '$VMFORK_NEWLINE', 'oci:/x']) {
    expect(await start({ fromImage })).toEqual(refusal(400, "is not an image's name"));
  }
  const steps = [
    [{ type: 'COPY', args: ['a', '/', '0 --from=/'] }, 'Step 1.*is not a user'],
    [{ type: 'COPY', args: ['a', '/', '', '7 --from=/'] }, 'must be octal'],
    [{ type: 'COPY', args: ['a', '/'], filesHash: '../template.json' }, 'A hash has'],
    [{ type: 'COPY', args: ['a', '/'], filesHash: 'absent' }, 'were not uploaded'],
    [{ type: 'ENV', args: ['A=1\nFROM /', ''] }, 'cannot name a variable'],
    [{ type: 'USER', args: ['x\nFROM /'] }, 'is not a user'],
    [{ type: 'WORKDIR', args: ['/x\nFROM /'] }, 'one line'],
    [{ type: 'WORKDIR', args: ['$UNKNOWN'] }, 'Write the value out'],
    [{ type: 'RUN', args: ['\0'] }, 'NUL'],
    [{ type: 'VOLUME', args: ['/'] }, 'type'],
  ];
  for (const [step, message] of steps) {
    expect(await start({ fromImage: 'local', steps: [step] })).toEqual(refusal(400, message));
  }
  expect(await start({})).toEqual(refusal(400, 'either fromImage or fromTemplate'));
  expect(await start({ fromImage: 'local', fromImageRegistry: {} })).toEqual(
    refusal(400, 'fromImageRegistry'),
  );
  expect(await api('POST', '/v3/templates', { name: 'a', maxCpuCount: 4 })).toEqual(
    refusal(400, 'maxCpuCount'),
  );
  expect(await api('POST', '/v3/templates', { name: '../a' })).toEqual(refusal(400, 'A name has'));
  expect(builds).toEqual([]);
});

test("an upload needs its URL's signature, and cannot reach outside its image", async () => {
  const { dir, api, ask } = await setup();
  const { templateID, buildID, start } = await ask();
  const link = async () => (await api('GET', `/templates/${templateID}/files/abc`)).body;
  const { url } = await link();
  const body = await tarOf([{ name: '../escaped', content: 'x' }]);
  const put = async (to) => (await fetch(to, { method: 'PUT', body })).status;
  vi.spyOn(Date, 'now').mockReturnValueOnce(0);
  const expired = new URLSearchParams(grantUpload(secret, templateID, 'abc'));
  vi.mocked(Date.now).mockRestore();
  const [bare] = url.split('?');
  const wrong = [
    bare,
    `${bare}?${expired}`,
    url.replace('/abc', '/abd'),
    url.replace('expires=', 'expires=1'),
  ];
  expect(await Promise.all(wrong.map(put))).toEqual([401, 401, 401, 401]);
  expect([(await link()).present, await put(url), (await link()).present]).toEqual([false, 200, true]);

  await start({ fromImage: 'local', steps: [{ type: 'COPY', args: ['.', '/'], filesHash: 'abc' }] });
  await eventually(
    async () => (await api('GET', `/templates/${templateID}/builds/${buildID}/status`)).body.reason,
  ).toEqual({ step: '1', message: expect.stringMatching('points outside the root') });
  expect(readdirSync(dir, { recursive: true }).filter((path) => path.endsWith('escaped'))).toEqual([]);
});

test('a log stops growing with output, and still takes the steps', () => {
  const log = new BuildLog();
  for (let piece = 0; piece < 100; piece++) log.addOutput('line\n'.repeat(200), 'stdout');
  log.add('info', 'the next step');
  expect(log.entries).toHaveLength(10_002);
  expect(log.entries.slice(-2).map(({ level }) => level)).toEqual(['warn', 'info']);
});

test('a start command that fails gives its status', () => {
  const [program, ...args] = serviceCommand('exit 3');
  expect(spawnSync(program, args, { env: { HOME: scratch() } }).status).toBe(3);
});

test('an account gets an unused id, a home and sudo rights', () => {
  const root = writeFiles(scratch(), {
    'etc/passwd': 'node:x:1000:1000::/:/bin/sh',
    'etc/group': 'staff:x:1001:\n',
  });
  const [shell, flags, script, ...args] = accountCommand('user');
  const confined = `chown() { :; }\n${script.replace(/(?<=[ <>"])\/(etc|home)\b/g, './$1')}`;
  expect(confined).not.toMatch(/(?<![.:])\/(etc|home)/);
  execFileSync(shell, [flags, confined, ...args], { cwd: root });
  const read = (path) => readFileSync(join(root, 'etc', path), 'utf8');
  expect(read('passwd')).toMatch(/^node:.*\nuser:x:1002:1002::\/home\/user:\/bin\/(ba)?sh\n$/);
  expect(read('group')).toBe('staff:x:1001:\nuser:x:1002:\n');
  expect(read('sudoers.d/vmfork')).toBe('"user" ALL=(ALL:ALL) NOPASSWD: ALL\n');
  expect(readdirSync(join(root, 'home'))).toEqual(['user']);
});
