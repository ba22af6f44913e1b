import { fileURLToPath } from 'node:url';
import { defineConfig } from 'vitest/config';

// `npm run test:linux` runs this suite, in the emulated host if need be.
export default defineConfig({
  root: fileURLToPath(new URL('.', import.meta.url)),
  test: {
    dir: 'test/linux',
    include: ['**/*.test.ts'],
    testTimeout: 600_000,
    hookTimeout: 600_000,
    reporters: ['verbose'],
    // Under emulation each new process takes seconds to start, so all files share one.
    fileParallelism: false,
    isolate: false,
    server: { deps: { external: [/\/dist\//, /\/scripts\//] } },
  },
});
