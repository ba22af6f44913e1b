import { existsSync } from 'node:fs';
import { mkdir, readFile, realpath, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { VmforkError } from 'vmfork';
import { simulator } from 'vmfork/testing';
import { unless } from '#lib/base/errors.js';
import { Lease } from '#lib/base/lease.js';
import { holding } from '#lib/base/native.js';
import { findFirecracker } from '#lib/firecracker/binary.js';
import { bareProbe, linuxGuest } from './guest.js';
import type { Lab, Suite } from './lab.js';
import { formatSuite } from './report/markdown.js';
import { plotsOf } from './report/plots.js';
import type { Results } from './results.js';
import { busySuite } from './suites/busy.js';
import { diskSuite } from './suites/disks.js';
import { axesSuite, dirtySuite } from './suites/experiment.js';
import { faultSuite } from './suites/faults.js';
import { fleetSuite } from './suites/fleet.js';
import { forkSuite } from './suites/fork.js';
import { imagesSuite } from './suites/images.js';
import { loadSuite, loopSuite } from './suites/load.js';
import { memorySuite } from './suites/memory.js';
import { remoteSuite } from './suites/remote.js';
import { rolloutSuite } from './suites/rollouts.js';
import { runningSuite } from './suites/running.js';
import { serverSuite } from './suites/server.js';
import { sharingSuite } from './suites/sharing.js';
import { stallSuite } from './suites/stalls.js';
import { storeSuite } from './suites/store.js';
import { viewSuite } from './suites/views.js';
import { describeHost, usedMiB } from './system.js';

const suites: Readonly<Record<string, Suite>> = {
  fork: forkSuite,
  stalls: stallSuite,
  rollouts: rolloutSuite,
  memory: memorySuite,
  sharing: sharingSuite,
  dirty: dirtySuite,
  axes: axesSuite,
  faults: faultSuite,
  views: viewSuite,
  running: runningSuite,
  store: storeSuite,
  disks: diskSuite,
  images: imagesSuite,
  loop: loopSuite,
  load: loadSuite,
  busy: busySuite,
  server: serverSuite,
  remote: remoteSuite,
  fleet: fleetSuite,
};

const usage = `Usage: vmfork bench [options] [suite...]

Measures forks on this host, and writes results.json, results.md and SVG plots.
Suites: ${Object.keys(suites).join(', ')}. All of them take about an hour and 16 GiB of memory.

Options:
  --quick               small sizes and one sample each, in about a minute
  --out <dir>           where the results go; suites that are not run keep theirs (default: vmfork-bench)
  --dir <dir>           where memory files go (default: /dev/shm)
  --disk-dir <dir>      a directory on a disk, for vmfork's stores and cold-cache figures (default: /var/tmp)
  --image <from>        run on a Linux image, given as to "vmfork build", and not on the probe guest
  --kernel <path>       the kernel for --image
  --base <tar>          an uncompressed root as the base in the images suite (default: a made-up one)
  --baseline <dir>      another built copy of vmfork, whose import and exec the server suite compares with
  --endurance <s>       for how many seconds the server suite kills clients (default: 600)
  --firecracker <path>  the binary to measure
  --simulator           use the simulator, whose figures say nothing about Firecracker
  --json                print the results as JSON

Examples:
  vmfork bench --quick
  vmfork bench fork faults --out results
`;

const options = {
  quick: { type: 'boolean', default: false },
  out: { type: 'string', default: 'vmfork-bench' },
  dir: { type: 'string', default: '/dev/shm' },
  'disk-dir': { type: 'string', default: '/var/tmp' },
  image: { type: 'string' },
  kernel: { type: 'string' },
  base: { type: 'string' },
  baseline: { type: 'string' },
  endurance: { type: 'string' },
  firecracker: { type: 'string' },
  simulator: { type: 'boolean', default: false },
  json: { type: 'boolean', default: false },
  help: { type: 'boolean', short: 'h', default: false },
} as const;

/** Throws if a child fails its verification. A missed target is reported, and is no failure. */
export async function main(args: readonly string[]): Promise<void> {
  const { values, positionals } = parseArgs({ args: [...args], options, allowPositionals: true });
  if (values.help) return void process.stdout.write(usage);
  const unknown = positionals.find((name) => !Object.hasOwn(suites, name));
  if (unknown)
    throw new RangeError(`There is no suite "${unknown}". Choose from ${Object.keys(suites).join(', ')}.`);
  if (values.endurance !== undefined && !/^\d+$/.test(values.endurance))
    throw new RangeError(`--endurance must be a whole number of seconds, but is "${values.endurance}".`);
  if (values.baseline !== undefined && !existsSync(join(values.baseline, 'dist/index.js')))
    throw new RangeError(`--baseline ${values.baseline} has no dist/index.js. Run "npm run build" there.`);
  // No suite is to use the user's own bucket.
  delete process.env.VMFORK_REMOTE;
  setFlagsFromString('--expose-gc');
  globalThis.gc = runInNewContext('gc');

  const binary = await findFirecracker(values.simulator ? simulator : values.firecracker);
  await using files = await leaseIn(values.dir);
  await using disk = await leaseIn(values['disk-dir']);
  const guest = values.image
    ? await linuxGuest(values.image, values.kernel, join(disk.dir, 'image'))
    : bareProbe;
  const host = await describeHost(binary.description, files.dir, disk.dir);
  const setting = { quick: values.quick, guest: guest.description, host };
  const results = await readResults(values.out);
  if (!values.json) console.log(`${describeSetting(setting)}\n`);

  for (const name of positionals.length > 0 ? positionals : Object.keys(suites)) {
    const lab: Lab = {
      firecracker: binary.path,
      guest,
      dir: files.dir,
      usedAtStartMiB: await usedMiB(files.dir),
      diskDir: disk.dir,
      base: values.base,
      baseline: values.baseline,
      enduranceSeconds: values.endurance === undefined ? undefined : Number(values.endurance),
      quick: values.quick,
      progress: (text) => console.error(`${name}: ${text}`),
    };
    // A bare Firecracker does not keep the process alive, as a Vm does.
    const result = await holding((suites[name] as Suite)(lab));
    results.suites[name] = { date: new Date().toISOString(), ...setting, ...result };
    await writeResults(values.out, results);
    if (!values.json) console.log(`\n${formatSuite(result)}\n`);
  }
  if (values.json) console.log(JSON.stringify(results));
  console.error(`The results are in ${values.out}.`);
}

/** A run that was interrupted leaves gigabytes behind, which the next one clears. */
async function leaseIn(parent: string): Promise<Lease> {
  const dir = join(parent, `vmfork-bench-${process.geteuid?.()}`);
  await Lease.sweep(dir);
  return Lease.create(dir);
}

function describeSetting({
  quick,
  guest,
  host,
}: Pick<Results['suites'][string], 'quick' | 'guest' | 'host'>): string {
  const facts = Object.entries(host).map(([name, value]) => `${name}: ${value}`);
  const warning = quick ? ' Quick mode: the sizes are too small for the targets to mean anything.' : '';
  return `Guest: ${guest}; ${facts.join('; ')}. Cells are p50 / p99.${warning}`;
}

async function readResults(dir: string): Promise<Results> {
  await mkdir(dir, { recursive: true });
  const text = await readFile(join(dir, 'results.json'), 'utf8').catch(unless('ENOENT'));
  return text === undefined ? { suites: {} } : JSON.parse(text);
}

async function writeResults(dir: string, results: Results): Promise<void> {
  const rounded = (_key: string, value: unknown): unknown =>
    typeof value === 'number' ? Number(value.toPrecision(6)) : value;
  await writeFile(join(dir, 'results.json'), `${JSON.stringify(results, rounded)}\n`);
  const sections = Object.entries(results.suites).map(
    ([name, suite]) =>
      `## ${name}\n\n${suite.date.slice(0, 10)}. ${describeSetting(suite)}\n\n${formatSuite(suite)}\n`,
  );
  await writeFile(join(dir, 'results.md'), ['# Results of `vmfork bench`\n', ...sections].join('\n'));
  for (const [name, svg] of plotsOf(results)) await writeFile(join(dir, name), svg);
}

if ((await realpath(process.argv[1] ?? '').catch(unless('ENOENT'))) === fileURLToPath(import.meta.url)) {
  await main(process.argv.slice(2)).catch((error) => {
    const isUsersToFix =
      error instanceof VmforkError || error instanceof RangeError || /^ERR_PARSE_ARGS/.test(error.code);
    console.error(isUsersToFix ? `vmfork bench: ${error.message}` : error);
    process.exit(1);
  });
}
