// Looks at other processes without a turn of the event loop.
import { readdirSync, readFileSync } from 'node:fs';

/** A thread or process can end between two reads. */
function unlessGone(read) {
  try {
    return read();
  } catch (error) {
    if (error.code !== 'ENOENT' && error.code !== 'ESRCH') throw error;
    return [];
  }
}

function statusesIn(dir) {
  const ids = unlessGone(() => readdirSync(dir)).filter((name) => /^\d+$/.test(name));
  return ids.flatMap((id) =>
    unlessGone(() => {
      const fields = readFileSync(`${dir}/${id}/stat`, 'latin1').split(') ').at(-1).split(' ');
      return [{ id: Number(id), state: fields[0], parent: Number(fields[1]), ticks: Number(fields[11]) }];
    }),
  );
}

/** `ticks` counts the time in user mode, a guest's included, in steps of 10 ms. */
export const threadsOf = (pid) => statusesIn(`/proc/${pid}/task`);

export const threadsOfChildren = () =>
  statusesIn('/proc').flatMap(({ id, parent }) => (parent === process.pid ? threadsOf(id) : []));

export const block = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
