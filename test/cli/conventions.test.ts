import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { withFlagNames } from '#lib/cli/flag-names.js';
import { buildProgram } from '#lib/cli/program.js';
import { clip, table } from '#lib/cli/text.js';
import { collectMetadata, parseBytes, parseDuration, parseMiB, parseName } from '#lib/cli/values.js';
import { pickAll, pickSnapshots } from '#lib/daemon/names.js';
import { shell } from './setup.js';

test('sizes are read as people type them', () => {
  const spellings = ['512', '512M', '512m', '512MB', '512MiB', '512Mi', '512 mb', ' 512M\r', '512\u00a0MB'];
  for (const text of [...spellings, '0.5G', '.5g', '0.5 GiB', '524288k', '536870912B', '536870912 b']) {
    expect(parseMiB(text), text).toBe(512);
  }
  expect(['1g', '1Gi', '2T'].map(parseBytes)).toEqual([2 ** 30, 2 ** 30, 2 ** 41]);
  for (const text of ['', 'M', '0', '-1G', '1e3', '0x10', '1GG', '1 000M', '9999999T', '1k']) {
    expect(() => parseMiB(text), text).toThrow(/^Give a/);
  }
  for (const text of ['1,5G', '1,024M']) expect(() => parseMiB(text)).toThrow(/without a comma/);
});

test('durations are too', () => {
  const expected = {
    90: 9e4,
    '1.1s': 1100,
    '500ms': 500,
    '5 min': 3e5,
    '1H30M': 54e5,
    '1h 30m': 54e5,
    '7 days': 6048e5,
    0: 0,
  };
  for (const [text, ms] of Object.entries(expected)) expect(parseDuration(text), text).toBe(ms);
  for (const text of ['', 's', '-1s', '1h30', '1:30', '1,5h', '2 months', '1.2.3']) {
    expect(() => parseDuration(text), text).toThrow(/^Give a duration/);
  }
});

test('names lose pasted space, and metadata that only looks like a number stays text', () => {
  expect(parseName(' cafe\u0301\r')).toBe('café');
  expect(() => parseName(' ')).toThrow(/1 to 255/);
  const pairs = ['reward=0.5', 'ok = true', 'commit=1234e567', 'zip=02134', 'q=a=b', 'text="7"'];
  expect(pairs.reduce((all, pair) => collectMetadata(pair, all), {})).toEqual({
    ...{ reward: 0.5, ok: true, commit: '1234e567', zip: '02134', q: 'a=b', text: '7' },
  });
});

test('metadata that does not print back the same stays text', () => {
  const read = (text) => collectMetadata(`key=${text}`).key;
  const numbers = [
    '3.10',
    '12345e6',
    '1.0',
    '1E3',
    '-0',
    '1e-400',
    '0.12345678901234567890',
    '9007199254740993',
  ];
  for (const text of [...numbers, '[3.9, 3.10]', '{"python":3.10}', '{"a":1,"a":2}'])
    expect(read(text)).toBe(text);
  const same = ['3.1', '-7', '0', '1e-7', 'null', '[1, "a b"]', '{ "a": { "b": "\\u00e9 3.10" } }', '"3.10"'];
  for (const text of same) expect(read(text), text).toEqual(JSON.parse(text));
});

test("tables and progress count a terminal's columns", () => {
  const names = ['ab', '漢', '👨‍👩‍👧', '🇯🇵', 'e\u0301e\u0301'];
  expect(table(names.map((name) => [name, '|']))).toEqual(names.map((name) => `${name}  |`));
  expect(clip('漢字漢字', 5)).toBe('漢字');
});

test('a word is an id, a name, the start of an id, or a pattern', () => {
  const vms = [
    { id: 'vm-abcd000000000000', name: 'try-10' },
    { id: 'vm-abcd111111111111', name: 'try-2' },
    { id: 'vm-1234000000000000', name: 'abcd0' },
    { id: 'vm-ffff000000000000', name: 'a*' },
  ];
  const found = (...words) => pickAll(words, vms, 'VM').map(({ name }) => name);
  expect(found('vm-1', 'ABCD1', 'try-2\r')).toEqual(['abcd0', 'try-2']);
  expect(found('abcd0', 'a*')).toEqual(['abcd0', 'a*']);
  expect(found('t*-*')).toEqual(['try-2', 'try-10']);
  expect(found('vm-f\r\nvm-1\n')).toEqual(['a*', 'abcd0']);
  expect(() => found('abcd')).toThrow(/more than one VM: vm-abcd0{12}, vm-abcd1{12}/);
  for (const word of ['', ' ', 'f', 'vm-', 'try', 'snap-1234', 'try-2*2']) {
    expect(() => found(word), word).toThrow(/There is no VM/);
  }
});

test("a snapshot's name stands for that name alone, and its id for all of them", () => {
  const kept = ['one', 'two'].map((name) => ({ id: 'snap-abcd000000000000', name }));
  const references = (word) => pickSnapshots([word], kept).map(({ reference }) => reference);
  expect(['two', 't*', 'abcd'].map(references)).toEqual([['two'], ['two'], [kept[0].id]]);
});

test("the library's messages name flags, and leave the user's text alone", () => {
  expect(withFlagNames('There is one named "a maxBytes b". Delete it, or pass { replace: true }.')).toBe(
    'There is one named "a maxBytes b". Delete it, or give --replace.',
  );
  expect(withFlagNames('/tmp/bootArgs is slow. Check bootArgs, or raise readyTimeoutMs.')).toBe(
    '/tmp/bootArgs is slow. Check --boot-args, or raise --ready-timeout.',
  );
  expect(withFlagNames('network.allow[0] must be a range')).toBe('--allow must be a range');
});

test('every command has examples in its help', async () => {
  const commands = [await buildProgram([])];
  for (const command of commands) commands.push(...command.commands);
  expect(commands.length).toBeGreaterThan(20);
  // The benchmark prints a help of its own.
  for (const command of commands.filter((each) => each.name() !== 'bench')) {
    let help = '';
    command.configureOutput({ writeOut: (text) => (help += text) }).outputHelp();
    expect(help, command.name()).toMatch(/Examples:\n.*vmfork/);
  }
});

test('a wrong command or option is a usage error, in JSON too', async () => {
  const { run, fails } = shell();
  await fails(2, /Did you mean fork/, 'frok');
  await fails(2, /such as 512M/, 'start', '-m', 'lots');
  await fails(2, /--memory, in MiB, is not valid.*1048576/, '--simulator', 'start', '-m', '536870912');
  const errors = await Promise.all([run(['fork', '--json']), run(['snapshot', 'rm', 'x', '--json'])]);
  expect(errors.map(({ code, stdout, stderr }) => [code, stdout, JSON.parse(stderr).error.code])).toEqual([
    [2, '', 'USAGE'],
    [3, '', 'NOT_FOUND'],
  ]);
});

test('the store follows --dir, then VMFORK_DIR, then XDG', async () => {
  const { home, run } = shell();
  await run(['ls', '--dir', 'relative']);
  await run(['ls'], { env: { VMFORK_DIR: '', XDG_DATA_HOME: join(home, 'data') } });
  await run(['ls'], { env: { VMFORK_DIR: '' } });
  const stores = ['relative', 'data/vmfork', '.local/share/vmfork', 'store'];
  expect(stores.map((dir) => existsSync(join(home, dir, 'format')))).toEqual([true, true, true, false]);
});
