import { dirname } from 'node:path';
import {
  type ApiConnection,
  type ApiReply,
  type ApiRequest,
  refusal,
  type SendOptions,
} from '../base/api-connection.js';
import { hasCode, VmforkError } from '../base/errors.js';
import type { NativePausePlan, NativePauseResult } from '../base/native-types.js';
import { type MemoryGuest, MemoryImage } from '../memory/index.js';
import { checkVmstateReply, vmstateRequest, vmstateSavedWords } from '../memory/vmstate.js';
import { isAtLeast } from './binary.js';
import { type BootConfig, bootRequests, parseConfig, put, type VmConfig } from './config.js';
import { fullAt, type SharedPath } from './shared-path.js';

export interface LoadConfig {
  vmstate: string;
  backend: { type: 'Uffd' | 'File'; path: string };
  trackDirtyPages: boolean;
  /** `parked` holds only the vCPUs, and not the devices, which spares a request before `resume`. */
  state: 'running' | 'parked' | 'paused';
  /** Replaces the path in the vmstate. */
  vsockPath?: string;
}

/** How memory is saved inside the pause: we freeze it, or Firecracker writes it to a file. */
export type MemoryRequest =
  | { freeze: MemoryGuest; dir: string; waitsForDrain: boolean }
  | { dump: SharedPath; type: 'Full' | 'Diff'; memoryMiB: number };

export interface CaptureRequest extends Partial<Pick<NativePausePlan, 'disks' | 'seals'>> {
  vmstate: SharedPath;
  /** Without it, the vmstate is saved alone. */
  memory?: MemoryRequest;
  /** For a VM that is about to end. It is still resumed if the capture fails. */
  staysPaused?: boolean;
}

export interface PauseResult
  extends Pick<NativePauseResult, 'disks' | 'whyNotHeld' | 'prepareMs' | 'pauseMs'> {
  /** What was frozen. */
  image: MemoryImage | undefined;
}

const setState = (state: string): ApiRequest => ({ method: 'PATCH', path: '/vm', body: { state } });
const [pause, resume] = [setState('Paused'), setState('Resumed')];
/** A dump counts as hung below 20 MiB a second. */
const dumpMsPerMiB = 50;

/** Firecracker's API, with the differences between its releases. */
export class FirecrackerApi {
  readonly version: string;
  readonly #connection: ApiConnection;
  readonly #explainExit: () => Promise<Error>;

  /** `explainExit` is asked when the connection ends under a request. */
  constructor(connection: ApiConnection, version: string, explainExit: () => Promise<Error>) {
    this.version = version;
    this.#connection = connection;
    this.#explainExit = explainExit;
  }

  get canMoveVsock(): boolean {
    return isAtLeast(this.version, '1.16.0');
  }

  /** Earlier releases map new memory over what a balloon discards, and no write to that can be tracked. */
  get reportsDiscards(): boolean {
    return isAtLeast(this.version, '1.11.0');
  }

  /** These releases leave vsock dead after a pause in which no snapshot was asked for. */
  get pauseNeedsSnapshot(): boolean {
    return /^1\.16\.[01]\b/.test(this.version);
  }

  /** These releases misplace pages when memory has several slots, as it does above 3 GiB. */
  writesSoundDiffs(memoryMiB: number): boolean {
    return memoryMiB <= 3072 || !/^1\.14\.[01]\b/.test(this.version);
  }

  async boot(config: BootConfig): Promise<void> {
    await this.#call(bootRequests(config, this.version));
    await this.#call([put('/actions', { action_type: 'InstanceStart' })]);
  }

  async load({ vmstate, backend, trackDirtyPages, state, vsockPath }: LoadConfig): Promise<void> {
    const tracking = isAtLeast(this.version, '1.13.0') ? 'track_dirty_pages' : 'enable_diff_snapshots';
    const load = put('/snapshot/load', {
      snapshot_path: vmstate,
      mem_backend: { backend_type: backend.type, backend_path: backend.path },
      [tracking]: trackDirtyPages,
      resume_vm: state === 'running',
      ...(vsockPath && { vsock_override: { uds_path: vsockPath } }),
    });
    // A failed load ends Firecracker, and a request behind it would make it panic before it replies.
    await this.#call([load]);
    if (state === 'paused') await this.pause();
  }

  async pause(): Promise<void> {
    await this.#call([pause], { undo: resume });
  }

  async resume(): Promise<void> {
    await this.#call([resume]);
  }

  /** Pauses, saves and resumes, with no JavaScript between. A failure leaves the VM as it was, if it can. */
  async capture(request: CaptureRequest, isRunning: boolean, signal?: AbortSignal): Promise<PauseResult> {
    const { vmstate, memory, disks = [], seals = [], staysPaused = false } = request;
    const dump = memory && 'dump' in memory ? memory : undefined;
    const freeze = memory && 'freeze' in memory ? memory : undefined;
    const plan = {
      pause,
      snapshot: dump
        ? put('/snapshot/create', {
            snapshot_type: dump.type,
            snapshot_path: vmstate.theirs,
            mem_file_path: dump.dump.theirs,
          })
        : vmstateRequest(vmstate.theirs),
      resume: isRunning ? resume : undefined,
      refusalWords: dump ? [] : vmstateSavedWords,
      extraMs: (dump?.memoryMiB ?? 0) * dumpMsPerMiB,
      staysPaused,
      disks,
      seals,
      freeze: freeze && { guest: freeze.freeze.handle, dir: freeze.dir, waitsForDrain: freeze.waitsForDrain },
    };
    const { refusal: refused, image, ...rest } = await this.#explaining(this.#connection.pause(plan, signal));
    try {
      if (refused?.request === 'snapshot' && !dump) checkVmstateReply(plan.snapshot, refused);
      if (refused) expectSuccess(plan[refused.request] ?? resume, refused);
    } catch (error) {
      const file =
        dump && /memory backing file|write memory/i.test(refused?.body ?? '') ? dump.dump : vmstate;
      throw fullAt(dirname(file.ours), error);
    }
    return { ...rest, image: image && MemoryImage.adopt(image) };
  }

  async replaceDrive(id: string, path: string): Promise<void> {
    await this.#call([
      { method: 'PATCH', path: `/drives/${id}`, body: { drive_id: id, path_on_host: path } },
    ]);
  }

  async state(): Promise<'Not started' | 'Running' | 'Paused'> {
    return JSON.parse(await this.#call([{ method: 'GET', path: '/' }])).state;
  }

  async config(): Promise<VmConfig> {
    return parseConfig(await this.#call([{ method: 'GET', path: '/vm/config' }]));
  }

  close(): void {
    this.#connection.close();
  }

  /** Gives the last reply's body, or the first refusal. Either way Firecracker has finished with them all. */
  async #call(requests: ApiRequest[], options?: SendOptions): Promise<string> {
    const replies = await this.#explaining(this.#connection.send(requests, options));
    for (const [index, reply] of replies.entries()) expectSuccess(requests[index] as ApiRequest, reply);
    return replies.at(-1)?.body ?? '';
  }

  async #explaining<Value>(work: Promise<Value>): Promise<Value> {
    try {
      return await work;
    } catch (error) {
      throw hasCode(error, 'FIRECRACKER_EXITED') ? await this.#explainExit() : error;
    }
  }
}

function expectSuccess(request: ApiRequest, reply: ApiReply): void {
  if (reply.status < 300) return;
  const cause = refusal(request, reply);
  if (cause.code !== 'FIRECRACKER_API') throw cause;
  if (/creating KVM object/.test(cause.message)) {
    const message = `Firecracker cannot open /dev/kvm. Use a host with virtualisation, and give this user access (sudo setfacl -m u:$USER:rw /dev/kvm). ${cause.message}`;
    throw new VmforkError('KVM_UNAVAILABLE', message, { cause });
  }
  if (/Failed to UFFD object/.test(cause.message)) {
    const message = `Firecracker may not use userfaultfd. Give this user access (sudo setfacl -m u:$USER:rw /dev/userfaultfd), or use memory 'mapped'. ${cause.message}`;
    throw new VmforkError('USERFAULTFD_UNAVAILABLE', message, { cause });
  }
  throw cause;
}
