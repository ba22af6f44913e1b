// The manual's `vmfork` commands go through the real parser, and none of them is carried out.
import { execFileSync } from 'node:child_process';
import type { Command } from 'commander';
import { expect, test } from 'vitest';
import { buildProgram } from '#lib/cli/program.js';
import { main } from '../cli/setup.js';
import { blocksIn, currentPages } from './pages.js';

const token = /#.*|[|&;<>()\n]|(?:'[^']*'|"[^"]*"|[^\s|&;<>()'"])+/g;
const launchers = /^(npx|sudo( -\w)*|kubectl exec \S+ --|(\w+=\S* ?)+|)$/;

/** The arguments of each `vmfork` that a script runs. */
function callsIn(script: string): string[][] {
  const commands: string[][] = [[]];
  for (const [word] of script.replaceAll('\\\n', ' ').matchAll(token)) {
    if (/^[#|&;<>()\n]/.test(word)) commands.push([]);
    else commands.at(-1).push(word.replace(/'([^']*)'|"([^"]*)"/g, '$1$2'));
  }
  return commands.flatMap((words) => {
    const at = words.indexOf('vmfork');
    return at >= 0 && launchers.test(words.slice(0, at).join(' ')) ? [words.slice(at + 1)] : [];
  });
}

const flagsIn = (words: string[]) =>
  words.filter((word) => /^--?[a-z]/.test(word)).map((word) => word.split('=')[0]);

let benchHelp: string | undefined;

/** `bench` has a parser of its own, which cannot be asked without running it. */
function benchProblem(args: string[]): string | undefined {
  benchHelp ??= execFileSync(process.execPath, [main, 'bench', '--help'], { encoding: 'utf8' });
  const known = benchHelp.split(/[\s,]+/);
  const unknown = flagsIn(args).find((flag) => flag !== '--help' && !known.includes(flag));
  return unknown && `unknown option '${unknown}'`;
}

async function problemInCall(args: string[]): Promise<string | undefined> {
  if (args[0] === 'bench') return benchProblem(args);
  const program = await buildProgram(args);
  const silence = (command: Command): void => {
    command.configureOutput({ writeOut() {}, writeErr() {} }).commands.forEach(silence);
  };
  silence(program);
  program.hook('preAction', () => {
    throw { exitCode: 0 };
  });
  return program.parseAsync(args, { from: 'user' }).then(
    () => 'it has no action',
    ({ exitCode, message }) => (exitCode === 0 ? undefined : message),
  );
}

/** A sentence may leave out operands and values, so only the names of commands and flags count. */
async function problemInMention(mention: string): Promise<string | undefined> {
  const words = mention
    .split(/ \\?\| | -- /)[0]
    .split(/[\s[\]]+/)
    .slice(1)
    .filter(Boolean);
  if (words[0] === 'bench') return benchProblem(words);
  let command = await buildProgram(words);
  const options = [...command.options];
  for (const word of words) {
    if (command.commands.length === 0 || !/^[a-z]/.test(word)) continue;
    command = command.commands.find((each) => [each.name(), ...each.aliases()].includes(word));
    if (!command) return `unknown command '${word}'`;
    options.push(...command.options);
  }
  const known = ['--help', ...options.flatMap(({ long, short }) => [long, short])];
  const unknown = flagsIn(words).find((flag) => !known.includes(flag));
  return unknown && `unknown option '${unknown}'`;
}

test('the parser takes every vmfork command in a shell block', async () => {
  const calls = blocksIn('sh').flatMap(({ place, code }) => callsIn(code).map((args) => ({ place, args })));
  expect(calls.length).toBeGreaterThan(30);
  for (const { place, args } of calls) {
    expect.soft(await problemInCall(args), `${place}: vmfork ${args.join(' ')}`).toBeUndefined();
  }
});

test('every command and flag that a sentence names exists', async () => {
  for (const { page, spans } of currentPages) {
    // "vmfork store 2" is what a store's file "format" holds.
    for (const span of spans.filter((text) => /^(npx |sudo )?vmfork (?!store \d)/.test(text))) {
      expect
        .soft(await problemInMention(span.replace(/^(npx|sudo) /, '')), `${page}: ${span}`)
        .toBeUndefined();
    }
  }
});

test('a wrong command is noticed', async () => {
  const [call] = callsIn("sudo -H vmfork fork 'a b' --copies 2 | cat # vmfork ls\n");
  expect(await problemInCall(call)).toContain("unknown option '--copies'");
  expect(await problemInCall(['start', '--memory', 'much'])).toContain('invalid');
  expect(await problemInCall(['bench', '--slow'])).toBe("unknown option '--slow'");
  expect(await problemInMention('vmfork gc')).toBe("unknown command 'gc'");
  expect(await problemInMention('vmfork snapshot gc [--all]')).toBe("unknown option '--all'");
});
