import { fileURLToPath } from 'node:url';
import { defineConfig } from 'vitest/config';
import { emulatedPool } from './scripts/linux-suite/emulated-pool.mjs';

const common = {
  env: { VMFORK_REMOTE: '' },
  testTimeout: 600_000,
  hookTimeout: 600_000,
  // Under emulation each new worker takes seconds to start, so all files share one.
  fileParallelism: false,
  isolate: false,
  tags: [{ name: 'long', description: 'Takes minutes in the emulated host, so .ci/run leaves it out' }],
  server: { deps: { external: [/\/dist\//, /\/scripts\//] } },
};

// `npm run test:linux` prepares the guest and chooses the host, then runs these.
export default defineConfig({
  root: fileURLToPath(new URL('.', import.meta.url)),
  test: {
    reporters: ['verbose'],
    teardownTimeout: 60_000,
    projects: [
      { test: { ...common, name: 'qemu', include: ['test/**/*.qemu.ts'] } },
      {
        test: {
          ...common,
          name: 'linux',
          include: ['test/linux/**/*.test.ts'],
          pool: process.env.VMFORK_LINUX_HOST === 'emulated' ? emulatedPool : 'forks',
        },
      },
    ],
  },
});
