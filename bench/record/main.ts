// Records the files of bench/traces. launch.mjs runs this on a host whose KVM boots Linux.
import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { Host, type Snapshot } from 'vmfork';
import { type BootFiles, buildImage, Sandbox } from 'vmfork/sandbox';
import { Lease } from '#lib/base/lease.js';
import { record } from './record.js';
import { countPages, kinds, type Trace } from './trace.js';
import { patienceMs, type Workload, workloads } from './workloads.js';

const memoryMiB = 1024;
/** `record` needs the store on tmpfs. */
const parentDir = '/dev/shm/vmfork-record';
const versions = `echo "Debian $(cat /etc/debian_version), Linux $(uname -r), $(python3 -V), 1 vCPU"`;

async function describeGuest(host: Host): Promise<string> {
  await using box = await Sandbox.create(host, 'debian');
  const { stdout } = await box.commands.run(['sh', '-ec', versions], { timeoutMs: patienceMs });
  const where = process.env.VMFORK_EMULATED_HOST === '1' ? 'in the emulated host' : 'on KVM';
  return `${stdout.trim()}, on Firecracker ${host.firecracker.version} ${where}`;
}

/** A fork's capture. Its parent has ended, so that only the child is logged. */
async function capture(host: Host, workload: Workload, wheels: string): Promise<Snapshot> {
  await using parent = await Sandbox.create(host, 'debian');
  await workload.prepare(parent, wheels);
  const snapshot = await parent.checkpoint();
  await snapshot.drained;
  return snapshot;
}

async function main(files: BootFiles, outDir: string, wheels: string, chosen: Workload[]): Promise<void> {
  await Lease.sweep(parentDir);
  await using lease = await Lease.create(parentDir);
  await using host = await Host.open({ dir: lease.dir, pool: 0, requestTimeoutMs: patienceMs });
  const patience = { bootTimeoutMs: patienceMs, requestTimeoutMs: patienceMs, hookTimeoutMs: patienceMs };
  await buildImage(host, { from: files, name: 'debian', memoryMiB, ...patience });
  const guest = await describeGuest(host);
  console.log(guest);

  for (const workload of chosen) {
    const { name, description, work } = workload;
    console.log(name);
    await using snapshot = await capture(host, workload, wheels);
    const touches = await record(host, snapshot, work);
    const trace: Trace = { name, description, guest, memoryMiB, touches };
    await writeFile(join(outDir, `${name}.json.gz`), gzipSync(JSON.stringify(trace), { level: 9 }));
    const counts = kinds.map((kind) => `${countPages(touches, kind)} ${kind}`);
    console.log(`  ${touches.length} runs; pages: ${counts.join(', ')}`);
  }
}

const fixtures = process.env.VMFORK_LINUX_FIXTURES;
const [outDir, wheels, ...names] = process.argv.slice(2);
const chosen = workloads.filter(({ name }) => names.length === 0 || names.includes(name));
if (fixtures && outDir && wheels && chosen.length >= names.length) {
  await main(JSON.parse(fixtures).debian, outDir, wheels, chosen);
} else {
  console.error(`Usage: npm run bench:record [-- ${workloads.map(({ name }) => `[${name}]`).join(' ')}]`);
  process.exitCode = 2;
}
