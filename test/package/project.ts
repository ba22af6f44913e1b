// A user's project, outside the checkout.
import { execFile } from 'node:child_process';
import { cpSync, existsSync, mkdirSync, mkdtempSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { delimiter, join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const checkout = fileURLToPath(new URL('../..', import.meta.url));

export const executables = [
  'vmfork-agent',
  'vmfork-disks',
  'vmfork-launch',
  'vmfork-probe',
  'vmfork-simulator',
];

export function which(program: string): string | undefined {
  return (process.env.PATH ?? '')
    .split(delimiter)
    .map((dir) => join(dir, program))
    .find((path) => existsSync(path));
}

export class Project {
  readonly scratch = mkdtempSync(join(tmpdir(), 'vmfork-package-'));
  readonly dir = join(this.scratch, 'project');
  readonly installed = join(this.dir, 'node_modules/vmfork');
  readonly env: NodeJS.ProcessEnv;

  /** With `programs`, PATH holds only those of them that this machine has. */
  constructor(programs?: string[]) {
    cpSync(join(checkout, 'test/package/consumer'), this.dir, { recursive: true });
    writeFileSync(join(this.dir, 'package.json'), '{ "name": "consumer", "private": true }\n');
    // What the outer npm and Vitest have set would lead back to the checkout.
    const inherited = Object.entries(process.env).filter(
      ([name]) =>
        !/^(npm_(config_local_prefix|package_|lifecycle_)|NODE_PATH$|VITEST|VMFORK_NATIVE_DIR$)/.test(name),
    );
    const outside = (process.env.PATH ?? '')
      .split(delimiter)
      .filter((dir) => !dir.endsWith('node_modules/.bin'));
    this.env = {
      ...Object.fromEntries(inherited),
      PATH: programs ? this.#link(programs) : outside.join(delimiter),
      VMFORK_DIR: join(this.scratch, 'store'),
      NO_COLOR: '1',
    };
  }

  /** Gives all that the command printed, and rejects with that unless it succeeds. */
  run(words: string[], options: { cwd?: string; env?: NodeJS.ProcessEnv } = {}): Promise<string> {
    const settings = {
      cwd: options.cwd ?? this.dir,
      env: { ...this.env, ...options.env },
      maxBuffer: 2 ** 26,
      timeout: 850_000,
    };
    return new Promise((resolve, reject) => {
      execFile(words[0], words.slice(1), settings, (error, stdout, stderr) => {
        if (!error) return resolve(stdout + stderr);
        reject(new Error(`${words.join(' ')} ended with ${error.signal ?? error.code}:\n${stdout}${stderr}`));
      }).stdin?.end();
    });
  }

  install(...args: string[]): Promise<string> {
    return this.run(['npm', 'install', '--no-audit', '--no-fund', '--prefer-offline', ...args]);
  }

  remove(): void {
    rmSync(this.scratch, { recursive: true, force: true });
  }

  #link(programs: string[]): string {
    const bin = join(this.scratch, 'bin');
    mkdirSync(bin);
    for (const program of programs) {
      const path = which(program);
      if (path) symlinkSync(path, join(bin, program));
    }
    return bin;
  }
}
