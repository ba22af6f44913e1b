// store-with-release.mjs JSON: has an earlier release keep a snapshot of a sandbox in which holder.py runs, and
// then suspend that sandbox. It loads no code of this checkout.
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { pathToFileURL } from 'node:url';

const { release, dir, mib, patience } = JSON.parse(process.argv[2]);
delete process.env.VMFORK_NATIVE_DIR;
const { Host } = await import(pathToFileURL(`${release.dir}/dist/index.js`).href);
const { buildImage, Sandbox } = await import(pathToFileURL(`${release.dir}/dist/sandbox/index.js`).href);

const host = await Host.open({ dir, pool: 0 });
try {
  await buildImage(host, { from: release.debian, name: 'image', memoryMiB: 256, diskMiB: 32, ...patience });
  const box = await Sandbox.create(host, 'image', { envs: { ORIGIN: 'release' } });
  const source = readFileSync(new URL('holder.py', import.meta.url), 'utf8');
  const python = await box.commands.spawn(['python3', '-ISc', source, `${mib}`]);
  const mark = async (word) => {
    python.stdin.write(`mark ${word}\n`);
    await once(python.stdout, 'data');
  };
  await mark('stored');
  await box.files.write('/state', 'stored');
  await box.commands.run(['sync'], { timeoutMs: 0 });
  await (await box.snapshot({ name: 'stored' })).close();
  await mark('suspended');
  await box.suspend();
  console.log(JSON.stringify({ pid: python.pid, suspended: box.id }));
} finally {
  await host.close();
}
