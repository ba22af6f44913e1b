// A real `vmfork serve` with its defaults, and a root that E2B's SDKs can use.
import { execFileSync, spawn } from 'node:child_process';
import * as fs from 'node:fs';
import { dirname, join } from 'node:path';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { findTool } from '#lib/base/run-tool.js';
import { firecrackerPath, fixtures } from './fixtures.js';

export const main = fileURLToPath(new URL('../../dist/cli/main.js', import.meta.url));

/** Refilling a pool, like frequent polling, takes the emulated host's only processor from the guests. */
export async function serve(dir: string, flags: string[], env = process.env) {
  const args = ['serve', '--json', '--port', '0', '--pool', '0', '--dir', dir, ...flags];
  args.push('--firecracker', firecrackerPath(), '--kernel', fixtures().vmlinux);
  const server = spawn(process.execPath, [main, ...args], { env, stdio: ['ignore', 'pipe', 'inherit'] });
  let printed = '';
  for await (const line of createInterface(server.stdout)) {
    printed += line;
    if (line === '}') break;
  }
  return { server, variables: JSON.parse(printed) };
}

/** BusyBox, and this machine's bash, which the SDKs run. Its profile replaces PATH, as Debian's does. */
export async function writeRoot(root: string): Promise<void> {
  const busybox = await findTool({ program: 'busybox', debianPackage: 'busybox-static' });
  const libraries = execFileSync('ldd', ['/bin/bash'], { encoding: 'utf8' }).match(/\/\S+/g) ?? [];
  const copies = [[busybox, '/bin/busybox'], ...['/bin/bash', ...libraries].map((path) => [path, path])];
  for (const [from, to] of copies as [string, string][]) {
    fs.mkdirSync(dirname(join(root, to)), { recursive: true });
    fs.copyFileSync(from, join(root, to));
  }
  for (const name of ['sh', 'cat', 'id', 'httpd', 'sleep', 'mkdir', 'chown', 'chmod', 'tail']) {
    fs.symlinkSync('busybox', join(root, 'bin', name));
  }
  fs.mkdirSync(join(root, 'etc'));
  fs.writeFileSync(
    join(root, 'etc/profile'),
    'PATH=/bin\nfor file in /etc/profile.d/*.sh; do . "$file"; done\n',
  );
}
