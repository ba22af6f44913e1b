import { defineConfig } from 'vitest/config';

export default defineConfig({
  test: {
    include: ['test/**/*.test.ts'],
    exclude: ['test/linux/**'],
    // Otherwise a missing snapshot would be looked for in the developer's bucket.
    env: { VMFORK_REMOTE: '' },
    testTimeout: 120_000,
    hookTimeout: 120_000,
    // Tests load the compiled package as users do, so that its workers and child processes run too.
    server: { deps: { external: [/\/dist\//] } },
  },
});
