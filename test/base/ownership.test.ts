// The one way to own a handle, and the one way to track work.
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { getEventListeners } from 'node:events';
import { setImmediate } from 'node:timers/promises';
import { describe, expect, onTestFinished, test } from 'vitest';
import { asTheyFinish } from '#lib/base/as-they-finish.js';
import { Reference } from '#lib/base/reference.js';
import { Scope } from '#lib/base/scope.js';
import { abortable, deferred } from '#lib/base/waiting.js';

const never = new Promise(() => {});

describe('a reference', () => {
  test('frees its value once, with the last close', async () => {
    const freed = [];
    const first = Reference.to('thing', 7, (value) => freed.push(value));
    const second = first.clone();
    await Promise.all([first.close(), first.close()]);
    expect([freed, second.value]).toEqual([[], 7]);
    expect(() => first.value).toThrow(expect.objectContaining({ code: 'CLOSED' }));
    const third = first.tryClone();
    await Promise.all([second.close(), third.close()]);
    expect([freed, first.tryClone()]).toEqual([[7], undefined]);
  });
});

describe('closing a scope', () => {
  test('aborts what it runs, waits for what it finishes, and refuses more', async () => {
    const scope = new Scope('thing');
    const save = deferred();
    const running = scope.run(undefined, (signal) => abortable(never, signal));
    const finishing = scope.finish(() => save.promise);
    let isClosed = false;
    const closing = scope.close().then(() => (isClosed = true));
    await expect(running).rejects.toMatchObject({ code: 'CLOSED' });
    await expect(scope.finish(async () => {})).rejects.toMatchObject({ code: 'CLOSED' });
    expect(isClosed).toBe(false);
    save.resolve();
    await Promise.all([finishing, closing]);
  });

  test('waits for work in the background, whose failure is reported', async () => {
    const reports = [];
    const listen = ({ during, error }) => reports.push([during, error.message]);
    subscribe('vmfork:error', listen);
    onTestFinished(() => void unsubscribe('vmfork:error', listen));
    const scope = new Scope('thing');
    scope.background(
      'tidying',
      setImmediate().then(() => Promise.reject(new Error('no broom'))),
    );
    await scope.close();
    expect(reports).toEqual([['tidying', 'no broom.']]);
  });
});

test("a scope obeys its caller's signal, and leaves no listener on it", async () => {
  const [scope, stop] = [new Scope('thing'), new AbortController()];
  await scope.run(stop.signal, async () => {});
  expect(getEventListeners(stop.signal, 'abort')).toEqual([]);
  const running = scope.run(stop.signal, (signal) => abortable(never, signal));
  stop.abort();
  await expect(running).rejects.toMatchObject({ code: 'ABORTED' });
});

test('results come as they finish, and leaving the loop discards the rest', async () => {
  const [slow, quick, discarded] = [deferred<string>(), deferred<string>(), []];
  const start = (add, signal) => {
    add(slow.promise);
    add(quick.promise);
    signal.addEventListener('abort', () => slow.resolve('slow'));
    quick.resolve('quick');
  };
  const given = [];
  for await (const value of asTheyFinish(start, (value) => discarded.push(value), undefined)) {
    given.push(value);
    break;
  }
  expect([given, discarded]).toEqual([['quick'], ['slow']]);
});
