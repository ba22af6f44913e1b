// npm run bench:record [-- name...]. The emulated host has no network, so the wheels are fetched out here.
import { realpathSync } from 'node:fs';
import { fetchWheels } from '../../scripts/linux-suite/wheels.mjs';

const wheels = await fetchWheels(new AbortController().signal);
if (!wheels) throw new Error('Recording needs pip, to fetch pytest and toolz. Install python3-pip.');

const outDir = realpathSync('bench/traces');
process.env.VMFORK_LINUX_SHARE = outDir;
process.argv.splice(2, 0, 'exec', process.execPath, 'dist/bench/record/main.js', outDir, wheels);
await import('../../scripts/linux-suite/main.mjs');
