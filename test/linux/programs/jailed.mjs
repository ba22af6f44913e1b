// jailed.mjs STORE IMAGE: starts a sandbox under the jailer, prints its Firecracker's pid, and stays.
import { Host } from 'vmfork';
import { Sandbox } from 'vmfork/sandbox';

const [dir, image] = process.argv.slice(2);
const host = await Host.open({ dir, jailer: true, pool: 0 });
console.log((await Sandbox.create(host, image)).pid);
