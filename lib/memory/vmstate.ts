import { ApiConnection, type ApiReply, type ApiRequest, refusal } from '../base/api-connection.js';
import { checkOptions, checkText } from '../base/arguments.js';
import { VmforkError } from '../base/errors.js';
import { abortable, throwIfAborted, type WaitOptions } from '../base/waiting.js';

/**
 * Saves the vmstate of a paused VM without its memory. Firecracker opens `path`, so a relative one starts
 * from its working directory or jail. Use tmpfs: the file is fsynced inside the pause.
 */
export async function saveVmstate(apiSocket: string, path: string, options: WaitOptions = {}): Promise<void> {
  const { signal } = checkOptions('options', options, ['signal']);
  const request = vmstateRequest(checkText('path', path));
  throwIfAborted(signal);
  const connection = ApiConnection.open(checkText('apiSocket', apiSocket));
  try {
    const [reply] = await abortable(connection.send([request]), signal);
    checkVmstateReply(request, reply as ApiReply);
  } finally {
    connection.close();
  }
}

/**
 * Firecracker has no call for this. But it writes the vmstate before it opens the memory file, and a path
 * beneath that very vmstate fails with ENOTDIR only once the vmstate exists.
 */
export function vmstateRequest(path: string): ApiRequest {
  const body = { snapshot_type: 'Full', snapshot_path: path, mem_file_path: `${path}/none` };
  return { method: 'PUT', path: '/snapshot/create', body };
}

/** All of these are in the refusal that `vmstateRequest` is meant to meet. */
export const vmstateSavedWords: readonly string[] = ['open on the memory backing file', 'os error 20)'];

/** Accepts only the failure that `vmstateRequest` is meant to meet. */
export function checkVmstateReply(request: ApiRequest, reply: ApiReply): void {
  if (reply.status === 400 && vmstateSavedWords.every((words) => reply.body.includes(words))) return;
  if (reply.status >= 300) throw refusal(request, reply);
  const message = "This Firecracker did not save the vmstate alone. Fork with strategy 'copy'.";
  throw new VmforkError('LIVE_UNAVAILABLE', message);
}
