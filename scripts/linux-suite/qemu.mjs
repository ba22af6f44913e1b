// The emulated host's QEMU process. It writes to no named file, so a run that is killed leaves none behind.
import { spawn } from 'node:child_process';
import { mkdtemp, open, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { findTool } from '#lib/base/run-tool.js';
import { makeOverlayDisk } from '#lib/images/ext4.js';

export const qemuTool = { program: 'qemu-system-x86_64', debianPackage: 'qemu-system-x86' };
const setpriv = { program: 'setpriv', debianPackage: 'util-linux' };

/** host-init.sh finds these by their order. */
const ports = ['control', 'stdout', 'stderr', 'channel'];
const firstPortFd = 3;
const monitorFd = firstPortFd + ports.length;
const diskFd = monitorFd + 1;
const diskMiB = 32_768;
const maxLogCharacters = 8192;

/**
 * The hardware, which must be the same when a machine is saved and when it is restored.
 * @returns {string[]}
 */
export function hardwareArgs() {
  const cpus = process.env.VMFORK_LINUX_CPUS || '1';
  return [
    // With a thread per processor, QEMU 7.2 can run stale code while the kernel patches itself, as KVM has it do
    // for each first and last VM. The kernel then dies with "Oops: int3".
    ['-machine', 'q35,sata=off,smbus=off', '-accel', 'tcg,thread=single', '-cpu', 'max'],
    ['-smp', cpus, '-m', process.env.VMFORK_LINUX_MIB || '4096'],
    ['-nodefaults', '-nic', 'none', '-display', 'none', '-no-reboot', '-serial', 'stdio'],
    ['-chardev', `socket,id=monitor,fd=${monitorFd}`, '-mon', 'chardev=monitor,mode=control'],
    ['-drive', `file=/proc/self/fd/${diskFd},format=raw,if=none,id=tmp,cache=unsafe,file.locking=off`],
    ['-device', 'virtio-blk-pci,drive=tmp'],
    ['-device', 'virtio-9p-pci,fsdev=outer,mount_tag=outer'],
    ['-device', 'virtio-9p-pci,fsdev=share,mount_tag=share'],
    ['-device', `virtio-serial-pci,max_ports=${ports.length + 1}`],
    ...ports.map((name, index) => [
      ['-chardev', `socket,id=${name},fd=${firstPortFd + index}`],
      ['-device', `virtserialport,chardev=${name},name=${name}`],
    ]),
  ].flat(2);
}

export class Qemu {
  /** The end of the machine's console and of QEMU's own complaints. */
  log = '';
  /** @type {Record<string, import('node:net').Socket>} */
  ports = {};
  /** @type {Promise<void>} */
  closed;
  #process;
  #replies;
  #note = (text) => {
    this.log = (this.log + text).slice(-maxLogCharacters);
  };

  /** @param {import('node:child_process').ChildProcess} child */
  constructor(child) {
    this.#process = child;
    this.closed = new Promise((resolve) => child.once('close', () => resolve()));
    for (const stream of [child.stdout, child.stderr]) stream.on('data', this.#note);
    for (const [index, name] of ports.entries()) this.ports[name] = child.stdio[firstPortFd + index];
    // The end of the process is reported through `closed`, and `failure` quotes the log.
    for (const source of [child, ...child.stdio]) source?.on('error', this.#note);
    this.#replies = createInterface(child.stdio[monitorFd])[Symbol.asyncIterator]();
  }

  /**
   * @param {{ args: string[], dir: string, share?: string, signal?: AbortSignal }} options
   * @returns {Promise<Qemu>}
   */
  static async start({ args, dir, share, signal }) {
    const exported = (id, path) =>
      `local,id=${id},path=${path.replaceAll(',', ',,')},security_model=none,multidevs=remap`;
    const command = [
      // QEMU ends with this process, however that ends.
      ['--pdeathsig', 'KILL', await findTool(qemuTool), ...hardwareArgs(), ...args],
      ['-fsdev', `${exported('outer', '/')},readonly=on`],
      ['-fsdev', share ? exported('share', share) : `${exported('share', '/')},readonly=on`],
    ].flat();
    const wrapper = await findTool(setpriv);
    const disk = await blankDisk(signal);
    const stdio = ['ignore', ...Array(monitorFd).fill('pipe'), disk.fd];
    const qemu = new Qemu(spawn(wrapper, command, { cwd: dir, stdio, signal, killSignal: 'SIGKILL' }));
    await disk.close();
    await qemu.ask('qmp_capabilities');
    return qemu;
  }

  /**
   * Runs one command of QEMU's monitor protocol, QMP.
   * @param {string} command
   * @param {object} [parameters]
   * @returns {Promise<any>}
   */
  async ask(command, parameters) {
    this.#process.stdio[monitorFd].write(`${JSON.stringify({ execute: command, arguments: parameters })}\n`);
    for (;;) {
      const { value } = (await Promise.race([this.#replies.next().catch(this.#note), this.closed])) ?? {};
      if (value === undefined) throw await this.failure('ended early');
      const reply = JSON.parse(value);
      if (reply.error) throw await this.failure(`refused ${command}: ${reply.error.desc}`);
      if (reply.return) return reply.return;
    }
  }

  /**
   * Ends the machine, and describes what went wrong.
   * @param {string} problem
   * @returns {Promise<Error>}
   */
  async failure(problem) {
    await this.close();
    return new Error(`The emulated host ${problem}. Its console:\n${this.log}`);
  }

  async close() {
    this.#process.kill('SIGKILL');
    for (const port of Object.values(this.ports)) port.resume();
    await this.closed;
  }
}

/**
 * @param {AbortSignal} [signal]
 * @returns {Promise<import('node:fs/promises').FileHandle>} an empty ext4 file system that has no name
 */
async function blankDisk(signal) {
  const dir = await mkdtemp(join(tmpdir(), 'vmfork-host-'));
  try {
    await makeOverlayDisk(join(dir, 'disk'), diskMiB, { signal });
    return await open(join(dir, 'disk'), 'r+');
  } finally {
    await rm(dir, { recursive: true });
  }
}
