import { writeFile } from 'node:fs/promises';
import { VmforkError } from '../base/errors.js';
import { readStart } from './compression.js';
import { type Tree, toRawPath } from './tree.js';
import type { Workspace } from './workspace.js';

/** The defaults for commands in the guest: a container image's ENV, WORKDIR and USER. */
export interface ImageConfig {
  env: string[];
  workdir: string;
  user: string;
}

const configPath = '/etc/vmfork/image.json';
const maxJsonBytes = 4 * 2 ** 20;

/** The JSON in one of a tree's files, or undefined if there is none. */
export async function readJson(tree: Tree, path: string): Promise<unknown> {
  const node = tree.find(toRawPath(path));
  if (node?.type !== 'file' || node.size > maxJsonBytes) return undefined;
  const text = new TextDecoder().decode(await readStart(node, node.size));
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

export function toImageConfig(label: string, env: unknown, workdir: unknown, user: unknown): ImageConfig {
  const isText = (value: unknown): value is string => typeof value === 'string' && !value.includes('\0');
  env ??= [];
  workdir ||= '/';
  user ||= 'root';
  if (Array.isArray(env) && env.every(isText) && isText(workdir) && isText(user))
    return { env, workdir, user };
  const message = `${label} is malformed. The environment must be a list of strings, the directory and user strings.`;
  throw new VmforkError('INVALID_FILE', message);
}

/** A directory or plain tar may bring a configuration of its own. */
export async function readOwnConfig(tree: Tree): Promise<ImageConfig> {
  const label = `The image's ${configPath}`;
  const own = tree.find(configPath) ? await readJson(tree, configPath) : {};
  if (typeof own !== 'object' || own === null || Array.isArray(own)) {
    throw new VmforkError('INVALID_FILE', `${label} is not a JSON object. Correct or remove it.`);
  }
  const { env, workdir, user } = own as Record<string, unknown>;
  return toImageConfig(label, env, workdir, user);
}

export async function addConfig(tree: Tree, config: ImageConfig, workspace: Workspace): Promise<void> {
  const bytes = Buffer.from(`${JSON.stringify(config)}\n`);
  const source = workspace.newPath();
  await writeFile(source, bytes);
  tree.add(configPath, {
    type: 'file',
    mode: 0o644,
    uid: 0,
    gid: 0,
    mtimeSeconds: 0,
    source,
    offset: 0,
    size: bytes.length,
  });
}
