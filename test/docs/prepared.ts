// The examples that need more than examples.test.ts gives them, under the file that prepares and runs each.
import { type Block, blocksIn } from './pages.js';

/** Each is found by its page and some of its text. */
export const preparedIn: Record<string, Record<string, [page: string, text: string]>> = {
  'test/docs/files.test.ts': {
    attach: ['docs/api.md', 'host.attach('],
    bootFiles: ['docs/images.md', "dir: 'python'"],
    extraModules: ['docs/images.md', 'extraModules'],
  },
  'test/docs/network.test.ts': {
    limits: ['docs/network.md', 'host.boot('],
    rules: ['docs/network.md', 'one database'],
    changedRules: ['docs/network.md', 'the defaults'],
    port: ['docs/sandboxes.md', 'getHost('],
  },
  'test/docs/bucket.test.ts': {
    push: ['docs/remote.md', 's3://'],
    rehearse: ['docs/remote.md', 'rehearse('],
    ray: ['docs/guides/fleet.md', 'import ray'],
  },
  'test/linux/manual.test.ts': {
    login: ['docs/api.md', "ready: 'login:'"],
    harbor: ['docs/guides/harness.md', '"harbor-'],
    dockerfile: ['docs/guides/task-image.md', 'buildImage('],
    template: ['docs/guides/task-image.md', 'Template.build('],
    install: ['docs/network.md', 'pip install'],
    service: ['docs/sandboxes.md', 'redis'],
    resize: ['docs/sandboxes.md', 'setNetwork('],
    inherit: ['docs/sandboxes.md', 'commands.connect('],
    changes: ['docs/sandboxes.md', 'changesSince('],
    jailer: ['docs/security.md', 'jailer: true'],
  },
};

function find([page, text]: [string, string]): Block {
  const found = blocksIn('js', 'ts', 'python').filter(
    (each) => each.page === page && each.code.includes(text),
  );
  if (found.length !== 1)
    throw new Error(`${found.length} examples of ${page} have ${text}. Exactly one must.`);
  return found[0];
}

export const prepared: Record<string, Block> = Object.fromEntries(
  Object.values(preparedIn)
    .flatMap((entries) => Object.entries(entries))
    .map(([name, entry]) => [name, find(entry)]),
);

export const isPrepared = (block: Block): boolean => Object.values(prepared).includes(block);
