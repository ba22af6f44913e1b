import { readdir } from 'node:fs/promises';
import type { Host, Snapshot } from 'vmfork';
import { Sandbox } from 'vmfork/sandbox';
import { KernelLog } from './kernel-log.js';
import { findMappings, pageIn, readPageTable } from './mappings.js';
import { type Touch, TouchList } from './trace.js';

/**
 * What a new child touches from its load until `work` ends. Its memory is a private mapping of a file on tmpfs,
 * so each page faults at its first read and its first write. No fault waits, so KVM never retries one
 * asynchronously, which it would do as a write.
 */
export async function record(
  host: Host,
  snapshot: Snapshot,
  work: (child: Sandbox) => Promise<void>,
): Promise<Touch[]> {
  // The faults of a process that is starting could be at addresses that later hold the guest.
  await host.warm({ count: 1 });
  using log = new KernelLog(host.firecracker.path);
  await using child = await Sandbox.create(host, snapshot, { memory: 'mapped' });
  await work(child);
  const pid = child.pid as number;
  // A pause through the API would touch pages of its own.
  process.kill(pid, 'SIGSTOP');

  const threads = new Set((await readdir(`/proc/${pid}/task`)).map(Number));
  const { memory, image } = await findMappings(pid, host.dir, child.vm.memoryMiB);
  const [memoryTable, imageTable] = [await readPageTable(pid, memory), await readPageTable(pid, image)];
  const events = log.stop();
  await child.kill({ force: true });

  const list = new TouchList();
  for (const event of events.filter(({ thread }) => threads.has(thread))) {
    if (event.type === 'request') {
      list.addRequest(event.offset, event.bytes, event.isWrite);
      continue;
    }
    const [page, imagePage] = [pageIn(memory, event.address), pageIn(image, event.address)];
    if (page !== undefined) list.addMemory(page, event.isWrite);
    if (imagePage !== undefined) list.addImage(imagePage);
  }
  compare('touched', list.touched, memoryTable.mapped);
  compare('written', list.written, memoryTable.copied);
  compare('image', list.image, imageTable.mapped);
  return list.touches;
}

/** The log may have more pages than the page table, since the balloon takes freed ones out of that. */
function compare(what: string, logged: ReadonlySet<number>, inTable: readonly number[]): void {
  console.log(`  ${what} pages: ${logged.size} in the log, ${inTable.length} in the page table`);
  const missed = inTable.filter((page) => !logged.has(page)).length;
  if (missed > 0)
    throw new Error(`The log lacks ${missed} ${what} pages, so it is not exact on this kernel.`);
}
