// The manual's examples that need a Linux guest. test/docs runs the others.
import * as fs from 'node:fs';
import { describe, expect, test } from 'vitest';
import { findTool } from '#lib/base/run-tool.js';
import { cpioArchive, initEntry } from '#lib/images/initrd.js';
import { type Block, blocksIn } from '../docs/pages.js';
import { prepared } from '../docs/prepared.js';
import { fragment, type RunOptions, runExample } from '../docs/run.js';
import { serveWith } from '../docs/stage.js';
import { needing } from '../images/harness.js';
import { type Files, writeFiles } from '../images/samples.js';
import { shared } from '../lifetime.js';
import { titled, skip as whyNoLab } from '../network/lab/lab.js';
import { fixtures } from './fixtures.js';
import { openWorld } from './manual-stage.js';
import { main } from './server.js';

const timeout = 1_800_000;
/** For those that boot a guest with an image, or start a server. */
const long = { tags: ['long'] };
const { title, skip } = await needing(titled("the manual's examples"), 'skopeo');
const harborName = /"(harbor-.*?)"/.exec(prepared.harbor.code)[1];

/** Code that gives whether a sandbox reaches the package index under that name. */
const reaches = (box: string, name: string) =>
  `await ${box}.commands.run(['wget', '-qO-', 'http://${name}:443/simple/flask']).then(() => true, () => false)`;

describe.skipIf(skip || whyNoLab)(title, { timeout }, () => {
  const world = shared(async () => {
    const opened = await openWorld();
    const images = fragment(`
      await buildImage(host, { from, name: 'task', memoryMiB: 192, network: true });
      const box = await Sandbox.create(host, 'task');
      for (const name of ['python', '${harborName}']) await (await box.snapshot({ name })).close();`);
    await runExample(await opened.stage(), images, { under: opened.under, linux: true, timeoutMs: timeout });
    return opened;
  });

  async function run(block: Block, options: RunOptions = {}, files: Files = {}) {
    const stage = await world().stage();
    writeFiles(stage.home, files);
    return runExample(stage, block, { under: world().under, linux: true, timeoutMs: timeout, ...options });
  }

  test(`${prepared.login.place} boots to a prompt, forks live, and keeps a child that answers`, async () => {
    const busybox = await findTool({ program: 'busybox', debianPackage: 'busybox-static' });
    const init = '#!/busybox sh\nwhile echo login:; read -r name; do echo "Welcome, $name."; done\n';
    const initrd = cpioArchive([
      { ...initEntry(fs.readFileSync(busybox)), name: 'busybox' },
      initEntry(Buffer.from(init)),
    ]);
    const before = `import { symlinkSync } from 'node:fs';
      symlinkSync(${JSON.stringify(fixtures().vmlinux)}, 'vmlinux');`;
    const after = `await fork.close();
      await new Promise((resolve) => {
        let shown = '';
        winner.console.on('data', (chunk) => (shown += chunk).includes('Welcome, ada.') && resolve());
        winner.console.write('ada\\n');
      });
      await prelude.report([fork.strategy, winner.name, host.vms.list().length]);`;
    const { reports } = await run(prepared.login, { before, after }, { initrd: Buffer.concat(initrd) });
    expect(reports).toEqual([['live', 'try-3', 2]]);
  });

  test(`${prepared.inherit.place} follows a command in the parent and in its child`, async () => {
    // make waits for this file, so that it is still running at the fork.
    const before = `const forkBox = box.fork.bind(box);
      box.fork = async () => {
        const made = await forkBox();
        for (const each of [box, ...made.children]) await each.files.write('go', '');
        return made;
      };`;
    const after = 'await prelude.report([stdout, (await job.wait()).stdout, (await same.wait()).stdout]);';
    expect((await run(prepared.inherit, { before, after })).reports).toEqual([['1\n', 'made\n', 'made\n']]);
  });

  test(`${prepared.changes.place} prints the event, the change and the metrics`, async () => {
    const { printed } = await run(prepared.changes);
    expect(printed).toContain('write a.py\n');
    expect(printed).toContain("[ { path: '/repo/a.py', change: 'modified', type: 'file' } ]\n");
    expect(printed).toMatch(/memoryUsedBytes: [1-9]/);
  });

  test(`${prepared.install.place} installs from the hosts that it allows, and then reaches nothing`, async () => {
    const after = `await prelude.report([await box.files.exists('/bin/requests'), ${reaches('box', 'pypi.org')}]);`;
    expect((await run(prepared.install, { after })).reports).toEqual([[true, false]]);
  });

  test(
    `${prepared.resize.place} boots the image again, narrows the network, and forks without one`,
    long,
    async () => {
      const after = `await prelude.report({
      memoryMiB: box.vm.memoryMiB,
      parent: [${reaches('box', 'api.example.com')}, ${reaches('box', 'pypi.org')}],
      child: [await fork.children[0].files.exists('/bin/setuptools'), ${reaches('fork.children[0]', 'api.example.com')}],
    });`;
      expect((await run(prepared.resize, { after })).reports).toEqual([
        { memoryMiB: 1024, parent: [true, false], child: [true, false] },
      ]);
    },
  );

  test(`${prepared.service.place} builds an image whose service is running`, long, async () => {
    const after = `const box = await Sandbox.create(host, 'redis');
      await prelude.report((await box.commands.run(['wget', '-qO-', 'http://127.0.0.1:6379'])).stdout);`;
    expect((await run(prepared.service, { after })).reports).toEqual(['served']);
  });

  test(`${prepared.jailer.place} gives the sandbox a user and a cgroup of its own`, long, async () => {
    const { reports } = await run(prepared.jailer, {
      after: 'await prelude.report(box.pid); await host.close();',
      onReport(pid) {
        expect(fs.statSync(`/proc/${pid}`).uid).toBeGreaterThanOrEqual(0x7000_0000);
        expect(fs.readFileSync(`/proc/${pid}/cgroup`, 'utf8')).toMatch(/vmfork-\d/);
      },
    });
    expect(reports).toHaveLength(1);
  });

  test(`${prepared.dockerfile.place} builds the page's Dockerfile, and runs its tests`, long, async () => {
    const [{ code }] = blocksIn('dockerfile').filter(({ page }) => page === prepared.dockerfile.page);
    // Its image would replace the others' "task", and its context must hold neither that store nor the home's links.
    const files = { Dockerfile: code, 'test_app.py': '', '.dockerignore': '*\n!test_app.py\n' };
    const { printed } = await run(prepared.dockerfile, { env: { VMFORK_DIR: 'store' } }, files);
    expect(printed).toMatch(/Starting flask run --port 8000\n.*collected test_app\.py\n/s);
  });

  const noPython = process.env.VMFORK_TEST_PYTHON ? '' : ' (skipped: VMFORK_TEST_PYTHON is not set)';

  describe.skipIf(noPython)(`through vmfork serve${noPython}`, long, () => {
    const variables = shared(async () => {
      const { env } = await world().stage();
      return serveWith([...world().under, process.execPath, main, 'serve', '--pool', '0'], env);
    });
    // The SDK gets more time, and polls less, since that takes the only processor from the guests.
    const before = [
      'import time, e2b.connection_config',
      'e2b.connection_config.REQUEST_TIMEOUT = 600',
      'time.sleep = lambda seconds, sleep=time.sleep: sleep(max(seconds, 3))',
    ].join('\n');

    test(`${prepared.harbor.place} keeps a snapshot that holds the answer`, async () => {
      const after =
        'with Sandbox.create("prepared") as trial: print(trial.files.read("/app/sum.txt"), end="")';
      expect((await run(prepared.harbor, { before, after, env: variables() })).printed).toBe('42\n');
    });

    test(`${prepared.template.place} builds a template whose sandbox serves the copied files`, async () => {
      const after = 'print(sandbox.commands.run("wget -qO- http://127.0.0.1:8000").stdout); sandbox.kill()';
      const files = { 'app/index.html': 'copied' };
      const { printed } = await run(prepared.template, { before, after, env: variables() }, files);
      expect(printed).toMatch(/pip install flask.*\ncopied\n$/s);
    });
  });
});
