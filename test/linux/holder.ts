// The host's side of programs/holder.py.
import { readFileSync } from 'node:fs';
import { deflateSync } from 'node:zlib';
import type { Sandbox } from 'vmfork/sandbox';
import { program } from './sandboxes.js';

/** Starts a Python process that holds `mib` of memory, and gives its pid once it does. */
export async function startHolder(box: Sandbox, mib: number): Promise<number> {
  const argv = ['python3', '-ISc', readFileSync(program('holder.py'), 'utf8'), `${mib}`];
  const holder = await box.commands.run(argv, { background: true, stdin: true, timeoutMs: 0 });
  await holder.disconnect();
  await ask(box, holder.pid, 'marks');
  return holder.pid;
}

export async function ask(box: Sandbox, pid: number, order: string): Promise<string> {
  let answered = () => {};
  const answer = new Promise<void>((resolve) => {
    answered = resolve;
  });
  const onStdout = (text: string) => text.endsWith('\n') && answered();
  await using handle = await box.commands.connect(pid, { onStdout, timeoutMs: 0 });
  await handle.sendStdin(`${order}\n`);
  await Promise.race([answer, handle.wait()]);
  return handle.stdout.trimEnd();
}

/** The Adler-32 of what a holder should have after these marks, computed without it. */
export function expectedChecksum(mib: number, marks: string[]): string {
  const memory = Buffer.alloc(
    mib << 20,
    Uint8Array.from({ length: 251 }, (_, index) => index),
  );
  for (const [index, mark] of marks.entries()) memory.write(mark, (index * 1021 * 4096) % memory.length);
  // A zlib stream ends with the Adler-32 of its contents.
  const stream = deflateSync(memory, { level: 0 });
  return `${stream.readUInt32BE(stream.length - 4)}`;
}
