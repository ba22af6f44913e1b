import { spawnSync } from 'node:child_process';
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { expect, onTestFinished, test } from 'vitest';

const script = fileURLToPath(new URL('../../scripts/check-imports.mjs', import.meta.url));

function check(files: Record<string, string>) {
  const dir = mkdtempSync(join(tmpdir(), 'vmfork-imports-'));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  for (const [path, text] of Object.entries({ 'lib/base/a.ts': '', 'native/os/a.hpp': '', ...files })) {
    mkdirSync(dirname(join(dir, path)), { recursive: true });
    writeFileSync(join(dir, path), text);
  }
  return spawnSync(process.execPath, [script, dir], { encoding: 'utf8' });
}

test('imports that point down pass', () => {
  const files = {
    'lib/vm/a.ts': "import { a } from '../base/a.js';",
    'native/pages/a.hpp': '#include "os/a.hpp"',
  };
  expect(check(files)).toMatchObject({ status: 0, stderr: '' });
});

test.each([
  [{ 'lib/base/a.ts': "await import('../vm/a.js');" }, 'lib/base/a.ts uses vm/a.ts'],
  [{ 'lib/store/a.ts': "import { a } from '../firecracker/a.js';" }, 'lib/store/a.ts uses firecracker/a.ts'],
  [{ 'lib/other/a.ts': '' }, 'lib/other/a.ts is in no layer'],
  [{ 'native/os/a.hpp': '#include <napi.h>' }, 'native/os/a.hpp uses Node-API'],
  [
    { 'lib/vm/a.ts': "import type { B } from './b.js';", 'lib/vm/b.ts': "export { a } from './a.js';" },
    'lib has a circle: vm/a.ts → vm/b.ts → vm/a.ts',
  ],
  [
    { 'native/os/a.hpp': '#include "os/b.hpp"', 'native/os/b.hpp': '#include "os/a.hpp"' },
    'native has a circle',
  ],
])('%o is refused', (files, complaint) => {
  expect(check(files)).toMatchObject({ status: 1, stderr: expect.stringContaining(complaint) });
});
