// Every example runs, except these, which are only type-checked. Each is found by its page and some of its text.
import type { Block } from './pages.js';

const linux = 'it needs a Linux guest';
const image = 'it builds a real image';
const network = 'a network needs root, and changes the host';
const bucket = 'it needs a bucket';

export const notRun: [page: string, text: string, reason: string][] = [
  ['docs/api.md', "ready: 'login:'", linux],
  ['docs/api.md', 'host.attach(', "it needs another program's Firecracker"],
  ['docs/guides/fleet.md', 'import ray', 'it needs Ray and a fleet'],
  ['docs/guides/harness.md', '"harbor-', 'it needs the template that Harbor builds'],
  ['docs/guides/task-image.md', 'buildImage(', image],
  ['docs/guides/task-image.md', 'Template.build(', image],
  ['docs/images.md', "dir: 'python'", image],
  ['docs/images.md', 'extraModules', image],
  ['docs/network.md', 'host.boot(', network],
  ['docs/network.md', 'pip install', network],
  ['docs/network.md', 'one database', network],
  ['docs/network.md', 'the defaults', network],
  ['docs/remote.md', 's3://', bucket],
  ['docs/remote.md', 'rehearse(', bucket],
  ['docs/sandboxes.md', 'redis', image],
  ['docs/sandboxes.md', 'setNetwork(', network],
  ['docs/sandboxes.md', 'commands.connect(', 'only the child of a Linux guest inherits processes'],
  ['docs/sandboxes.md', 'changesSince(', "it compares a Linux guest's root with its image"],
  ['docs/sandboxes.md', 'getHost(', "a simulated guest's port 8000 would be this machine's"],
  ['docs/security.md', 'jailer: true', 'the jailer needs root and Firecracker'],
];

export function whyNotRun({ page, code }: Block): string | undefined {
  return notRun.find((entry) => entry[0] === page && code.includes(entry[1]))?.[2];
}
