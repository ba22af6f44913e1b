// A host and an internet for the manual's examples. Real packages would take an hour under emulation, so the
// registry's images are BusyBox, and the programs that the examples name are scripts.
import { execFileSync } from 'node:child_process';
import * as fs from 'node:fs';
import { dirname, join } from 'node:path';
import { onHost, serveFiles, serveHub } from '../docs/services.js';
import { makeStage } from '../docs/stage.js';
import { writeFiles } from '../images/samples.js';
import { atEnd } from '../lifetime.js';
import { Lab } from '../network/lab/lab.js';
import { makeDirectory } from '../sandbox/agent/setup.js';
import { firecrackerPath, fixtures } from './fixtures.js';
import { writeRoot } from './server.js';

const indexAddress = '203.0.113.7';

const programs = {
  // As the real one does, it asks one host for the index, and another for the file.
  'bin/pip': `shift
    for name; do
      case $name in -*) continue ;; .) name=setuptools ;; esac
      url=$(wget -qO- http://pypi.org:443/simple/$name)
      wget -qO /bin/$name "$url"
      chmod +x /bin/$name
    done`,
  'bin/make': 'until [ -e go ]; do sleep 0.2; done; echo made',
  'bin/redis-server': 'exec httpd -f -p 6379 -h /srv',
  'repo/agent': 'echo changed >>a.py',
};

const packages = {
  flask: 'exec httpd -f -p "$3"',
  pytest: 'echo "collected $(ls test_*.py)"',
  requests: '',
  setuptools: '',
};

const script = (body: string) => `#!/bin/sh -e\n${body}\n`;

async function layer(): Promise<Buffer> {
  const root = await makeDirectory();
  await writeRoot(root);
  for (const name of ['ls', 'wc', 'grep', 'wget']) fs.symlinkSync('busybox', join(root, 'bin', name));
  writeFiles(root, {
    'etc/passwd': 'root:x:0:0::/root:/bin/sh\napp:x:1001:1001::/srv:/bin/sh\n',
    'repo/a.py': '# $(false)\n',
    'srv/index.html': 'served',
  });
  for (const [path, body] of Object.entries(programs))
    fs.writeFileSync(join(root, path), script(body), { mode: 0o755 });
  return execFileSync('tar', ['-cC', root, '.'], { maxBuffer: 2 ** 26 });
}

async function serveIndex({ host, internet }: Lab): Promise<void> {
  const files = Object.entries(packages).flatMap(([name, body]) => [
    [`simple/${name}`, `http://files.pythonhosted.org:443/packages/${name}`],
    [`packages/${name}`, script(body)],
  ]);
  await serveFiles(Object.fromEntries(files), await onHost(internet), indexAddress, 443);
  const names = ['pypi.org', 'files.pythonhosted.org', 'api.example.com'];
  await host.serveNames('127.0.0.53', Object.fromEntries(names.map((name) => [name, [indexAddress]])));
}

export async function openWorld() {
  const lab = await Lab.open([indexAddress]);
  atEnd(() => lab[Symbol.asyncDispose]());
  const [under, layers, store] = [await onHost(lab.host), [await layer()], await makeDirectory()];
  await serveIndex(lab);
  const images = {
    'python:3.12-slim': { layers, config: { WorkingDir: '/repo' } },
    'redis:7': { layers, config: { Cmd: ['redis-server'] } },
  };
  const settings = await serveHub(images, under);

  /** A home in which `vmfork setup` seems to have run. All share one store. */
  async function stage() {
    const made = await makeStage();
    const kernel = join(writeFiles(made.home, settings), '.cache/vmfork/kernel/x86_64/6.12.0/vmlinux');
    fs.mkdirSync(dirname(kernel), { recursive: true });
    fs.symlinkSync(fixtures().vmlinux, kernel);
    Object.assign(made.env, { VMFORK_DIR: join(store, 'store'), VMFORK_FIRECRACKER: firecrackerPath() });
    return made;
  }
  return { under, stage };
}
