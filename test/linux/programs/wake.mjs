// wake.mjs STORE ID PID: wakes a sandbox in which holder.py runs, and prints what it finds there.
import { once } from 'node:events';
import { Host } from 'vmfork';
import { Sandbox } from 'vmfork/sandbox';

const [dir, id, pid] = process.argv.slice(2);
const host = await Host.open({ dir, pool: 0 });
try {
  const box = await Sandbox.wake(host, id);
  const before = Date.now();
  await box.files.write('/now', 'x');
  const behindMs = before - (await box.files.getInfo('/now')).modifiedTime;

  const holder = await box.commands.attach(Number(pid));
  holder.stdin.write('mark after\n');
  const [marks] = await once(holder.stdout.setEncoding('utf8'), 'data');
  const { stdout: identity } = await box.commands.run(['sh', '-c', 'echo $(hostname) $ROLE']);
  console.log(JSON.stringify({ behindMs, marks, identity, log: await box.files.read('/hook.log') }));
} finally {
  await host.close();
}
