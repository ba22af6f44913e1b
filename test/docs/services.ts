// Stand-ins for what the examples reach over a network.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { type Files, inDirectory, ociLayout, type SampleImage, writeFiles } from '../images/samples.js';
import { atEnd } from '../lifetime.js';
import type { NetNamespace } from '../network/lab/lab.js';
import { makeDirectory } from '../sandbox/agent/setup.js';
import { stageFile } from './stage.js';

export const inside = ({ path }: NetNamespace): string[] => ['nsenter', `--net=${path}`];

/** Gives the port. */
export async function serveFiles(files: Files, under: string[], address = '127.0.0.1', port = 0) {
  const dir = writeFiles(await makeDirectory(), files);
  const script = fileURLToPath(stageFile('serve-files.js'));
  const [program, ...args] = [...under, process.execPath, script, dir, address, String(port)];
  const server = spawn(program, args, { stdio: ['pipe', 'pipe', 'inherit'] });
  const exited = once(server, 'exit');
  atEnd(() => server.kill() && exited);
  return Number(String(await once(server.stdout, 'data')));
}

/** Serves images by their names on Docker Hub. Gives the files of a home in which skopeo takes it for that. */
export async function serveHub(images: Record<string, SampleImage>, under: string[] = []): Promise<Files> {
  const files: Files = {};
  for (const [reference, image] of Object.entries(images)) {
    const [name, tag] = reference.split(':');
    const layout = ociLayout(image);
    const blobs = Object.entries(layout).map(([path, data]) => [path.replace('sha256/', 'sha256:'), data]);
    const { digest } = JSON.parse(layout['index.json'] as string).manifests[0];
    const repository = Object.fromEntries(blobs);
    repository[`manifests/${tag}`] = repository[`blobs/${digest}`];
    Object.assign(files, inDirectory(join('v2/library', name), repository));
  }
  const location = `127.0.0.1:${await serveFiles(files, under)}`;
  return {
    '.config/containers/registries.conf': `[[registry]]\nprefix = "docker.io"\nlocation = "${location}"\ninsecure = true\n`,
  };
}

/** Goes before a command, which then has the lab's host for its network and 127.0.0.53 for its name server. */
export async function onHost(host: NetNamespace): Promise<string[]> {
  const dir = writeFiles(await makeDirectory(), { 'resolv.conf': 'nameserver 127.0.0.53\n' });
  const script = 'mount --bind "$0/resolv.conf" /etc/resolv.conf; exec "$@"';
  return [...inside(host), 'unshare', '--mount', 'sh', '-ec', script, dir];
}
