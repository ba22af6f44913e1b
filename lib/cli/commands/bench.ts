import type { Command } from 'commander';

/** The benchmark has options of its own, and gets every word after `bench` as it was typed. */
export function addBench(program: Command, args: readonly string[]): void {
  program
    .command('bench')
    .description('measure forks against stock Firecracker (see bench --help)')
    .helpOption(false)
    .allowUnknownOption()
    .allowExcessArguments()
    .action(async () => {
      const { main } = await import(new URL('../../bench/main.js', import.meta.url).href);
      const code: unknown = await main(args.slice(args.indexOf('bench') + 1));
      if (typeof code === 'number') process.exitCode = code;
    });
}
