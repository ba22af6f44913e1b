import { PassThrough, type Readable } from 'node:stream';
import { Busboy, type BusboyInstance } from '@fastify/busboy';
import { abortable } from '../../base/waiting.js';
import { ApiError } from '../context.js';

/** Gives each part named "file" to `store`, one after the other. It holds little, however many there are. */
export async function readParts(
  contentType: string,
  body: AsyncIterable<Buffer>,
  store: (filename: string | undefined, data: Readable) => Promise<void>,
): Promise<void> {
  const parser = parserFor(contentType);
  const failed = new AbortController();
  const open = new Set<Readable>();
  const fail = (error: unknown): void => {
    failed.abort(error);
    for (const data of open) data.destroy(failed.signal.reason);
  };
  const failMalformed = (): void => fail(malformed());
  let [allButLast, all] = [Promise.resolve(), Promise.resolve()];

  parser.on('error', failMalformed).on('file', (field, part, filename) => {
    part.on('error', failMalformed);
    if (field !== 'file' || failed.signal.aborted) return void part.resume();
    const data = part.pipe(new PassThrough()).on('error', fail);
    open.add(data);
    allButLast = all;
    all = all
      .then(() => (failed.signal.aborted ? undefined : store(filename && unescaped(filename), data)))
      .catch(fail)
      .finally(() => open.delete(data));
  });
  const wait = (work: Promise<unknown>): Promise<unknown> => abortable(work, failed.signal);
  try {
    const finished = new Promise((resolve) => parser.once('finish', resolve));
    for await (const chunk of body) {
      await wait(new Promise((resolve) => parser.write(chunk, resolve)));
      // The parser only waits for large parts, and would read on through small ones.
      await wait(allButLast);
    }
    parser.end();
    await wait(finished);
    await wait(all);
  } catch (error) {
    fail(error);
    throw failed.signal.reason;
  }
}

function parserFor(contentType: string): BusboyInstance {
  try {
    // A part's filename is the whole path, and a part may have none.
    return new Busboy({
      headers: { 'content-type': contentType },
      preservePath: true,
      isPartAFile: () => true,
    });
  } catch {
    throw malformed();
  }
}

function malformed(): ApiError {
  return new ApiError(400, 'The multipart body is malformed or cut short. Check its boundary.');
}

/** As HTML's forms escape them. */
function unescaped(filename: string): string {
  return filename.replace(/%(22|0A|0D)/g, (code) => decodeURIComponent(code));
}
