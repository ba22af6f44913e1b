import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { expect } from 'vitest';
import type { Project } from './project.js';

/** The installed `vmfork serve` starts, answers E2B's API, and stops when it is told to. */
export async function expectServing(project: Project): Promise<void> {
  const findSimulator = "console.log((await import('vmfork/testing')).simulator)";
  const simulator = (await project.run(['node', '--input-type=module', '-e', findSimulator])).trim();
  const server = spawn(
    join(project.dir, 'node_modules/.bin/vmfork'),
    ['serve', '--json', '--port', '0', '--no-jailer', '--no-limits', '--log-level', 'error'],
    {
      cwd: project.dir,
      env: { ...project.env, VMFORK_FIRECRACKER: simulator, VMFORK_API_KEY: '' },
      stdio: ['ignore', 'pipe', 'inherit'],
    },
  );
  const exited = once(server, 'exit');
  try {
    let json = '';
    for await (const line of createInterface(server.stdout)) {
      json += line;
      if (line === '}') break;
    }
    const { E2B_API_URL, E2B_API_KEY } = JSON.parse(json);
    const reply = await fetch(`${E2B_API_URL}/v2/sandboxes`, { headers: { 'X-API-Key': E2B_API_KEY } });
    expect([reply.status, await reply.json()]).toEqual([200, []]);
  } finally {
    server.kill('SIGTERM');
  }
  expect(await exited).toEqual([0, null]);
}
