import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { expect, test } from 'vitest';
import { makeCertificate, simulatedGateway } from './setup.js';

const python = process.env.VMFORK_TEST_PYTHON;
const reason = python ? '' : ' (skipped: VMFORK_TEST_PYTHON does not name a Python that has e2b and pytest)';
const file = fileURLToPath(new URL('test_sdk.py', import.meta.url));

test.skipIf(!python).each(['plain HTTP', 'TLS'])(
  `E2B's Python SDK works over %s${reason}`,
  async (transport) => {
    const tls = transport === 'TLS' && (await makeCertificate());
    const { env, work } = await simulatedGateway(tls ? { tls } : {});
    const args = ['-B', '-m', 'pytest', '-q', '-p', 'no:cacheprovider', `--basetemp=${work}/tests`, file];
    const options = {
      env: { PATH: process.env.PATH, ...env, ...(tls && { SSL_CERT_FILE: tls.path }) },
      timeout: 100_000,
    };
    const output = await new Promise((resolve) =>
      execFile(python, args, options, (_error, out, err) => resolve(out + err)),
    );
    expect(output).toMatch(tls ? /\n4 passed in / : /\n3 passed, 1 skipped in /);
  },
);
