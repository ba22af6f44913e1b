// Other processes, users and file systems, for tests that need their own.
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { appendFileSync, chmodSync, readFileSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { text } from 'node:stream/consumers';
import { fileURLToPath } from 'node:url';
import { expect, onTestFinished } from 'vitest';
import { isRoot, mib, scratchDir, works } from './setup.js';

const preludeUrl = new URL('./prelude.js', import.meta.url);

/** An id that no account has, so that limits on a user's processes count only ours. */
const strangerId = 0x6000_0000 + process.pid;
const becomeStranger = ['setpriv', `--reuid=${strangerId}`, `--regid=${strangerId}`, '--clear-groups'];

/** Put before a command, it makes sure that an ordinary user runs it. */
export const asUser: string[] = isRoot ? becomeStranger : ['env'];
export const whyNoUser =
  !works(asUser[0], ...asUser.slice(1), process.execPath, fileURLToPath(preludeUrl)) &&
  'an ordinary user cannot run Node in this checkout';
export const whyNoMounts =
  !works('unshare', '--mount', 'mount', '-t', 'tmpfs', 'none', '/tmp') && 'mounting needs root';

/** Put before `asUser`, it gives that user KVM and userfaultfd, in a mount namespace that nobody else sees. */
export function withOwnDevices(): string[] {
  const script = `mount -t tmpfs none "$0"
    for name in kvm userfaultfd; do
      cp -a /dev/$name "$0" && chmod 666 "$0/$name" && mount --bind "$0/$name" /dev/$name
    done
    exec "$@"`;
  return ['unshare', '--mount', 'sh', '-ec', script, scratchDir()];
}

export function whyNoImageOf(kind: 'ext4' | 'xfs'): string | false {
  return (
    whyNoMounts ||
    (!works(`mkfs.${kind}`, '-V') && `mkfs.${kind} is not on PATH`) ||
    (!readFileSync('/proc/filesystems', 'utf8').includes(kind) && `the kernel has no ${kind}`) ||
    (!works('losetup', '--find') && 'there is no loop device')
  );
}

interface ProgramOptions {
  /** Goes before Node on the command line. */
  under?: string[];
  /** Holds its store and its run directory. */
  home?: string;
}

/** The source of a module that runs `body` with the names of prelude.js. */
export function moduleOf(body: string): string {
  const names = 'assert, checkHost, Host, Probe, probeGuest, open, boot, checksum, report';
  return `import { ${names} } from '${preludeUrl}';\n${body}`;
}

/** Starts a Node process whose `open()` gives a host for this binary. */
export function startProgram(binary: string, body: string, options: ProgramOptions = {}) {
  const { under = [], home = scratchDir() } = options;
  chmodSync(home, 0o777);
  const dir = join(home, 'store');
  const env = { ...process.env, VMFORK_FIRECRACKER: binary, VMFORK_DIR: dir, VMFORK_RUN_DIR: home };
  const path = join(home, 'program.mjs');
  writeFileSync(path, moduleOf(body));
  const [command, ...args] = [...under, process.execPath, path];
  const child = spawn(command, args, { env, cwd: home });
  const exited = once(child, 'exit');
  const stderr = text(child.stderr);
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  onTestFinished(async () => void (child.kill('SIGKILL') && (await exited)));
  const next = async () => {
    const { value, done } = await lines.next();
    return done ? expect.unreachable(`It ended with ${await exited}: ${await stderr}`) : JSON.parse(value);
  };
  return { child, home, dir, exited, stderr, lines, next };
}

/** Gives the one value that the program reports. It must print nothing else, and end by itself with 0. */
export async function runProgram(binary: string, body: string, options?: ProgramOptions) {
  const program = startProgram(binary, body, options);
  const value = await program.next();
  const rest = [await program.stderr, (await program.lines.next()).value, await program.exited];
  expect(rest).toEqual(['', undefined, [0, null]]);
  return value;
}

/** A shell holds the mount until its input closes, so it goes even if the test is killed. */
async function mounted(...args: string[]): Promise<string> {
  const dir = scratchDir();
  const holder = spawn('sh', ['-c', 'mount "$@" "$0" && echo && cat; umount -l "$0"', dir, ...args], {
    stdio: ['pipe', 'pipe', 'inherit'],
    detached: true,
  });
  const exited = once(holder, 'exit');
  onTestFinished(async () => void (holder.stdin.end() && (await exited)));
  await Promise.race([once(holder.stdout, 'data'), exited.then(() => expect.unreachable('mount failed'))]);
  return dir;
}

function mountedImage(sizeMiB: number, mkfs: string, ...args: string[]): Promise<string> {
  const image = join(scratchDir(), 'image');
  writeFileSync(image, '');
  truncateSync(image, sizeMiB * mib);
  execFileSync(mkfs, ['-q', ...args, image]);
  return mounted('-o', 'loop', image);
}

export async function smallDisk(sizeMiB: number, kind: 'tmpfs' | 'ext4' = 'tmpfs') {
  const dir = await (kind === 'tmpfs'
    ? mounted('-t', 'tmpfs', '-o', `size=${sizeMiB}m`, 'none')
    : mountedImage(sizeMiB, 'mkfs.ext4', '-b', '4096', '-m', '0'));
  const filler = join(dir, 'filler');
  const fill = () => {
    // ext4 gives back a part of what it had reserved when it writes the data out.
    for (let pass = 0; pass < 3; pass++) {
      execFileSync('sync', ['--file-system', dir]);
      expect(() => appendFileSync(filler, Buffer.alloc(sizeMiB * mib))).toThrow('ENOSPC');
    }
  };
  return { dir, fill, free: () => truncateSync(filler) };
}

export function xfsDisk(): Promise<string> {
  return mountedImage(320, 'mkfs.xfs', '-m', 'reflink=1');
}

export function ramfsDisk(): Promise<string> {
  return mounted('-t', 'ramfs', 'none');
}
