// Small made-up archives, container images and kernels.
import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { mkdirSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { gzipSync } from 'node:zlib';
import { pack } from 'tar-stream';

export const release = '6.12.0-sample';
export const mtime = new Date('2020-02-02T02:02:02Z');
export const architecture = process.arch === 'x64' ? 'amd64' : process.arch;

export type Files = Record<string, string | Buffer>;
export type TarEntry = Parameters<ReturnType<typeof pack>['entry']>[0] & { content?: string | Buffer };

export function tarOf(entries: TarEntry[]): Promise<Buffer> {
  const archive = pack();
  for (const { content, ...header } of entries) archive.entry({ mtime, ...header }, content ?? '');
  archive.finalize();
  return buffer(archive as unknown as AsyncIterable<Buffer>);
}

export function tarOfFiles(files: Files): Promise<Buffer> {
  return tarOf(Object.entries(files).map(([name, content]) => ({ name, content })));
}

/** What marks any files as a root, as in the output of `docker export`. */
export const rootMark = '.dockerenv';

export function rootTar(entries: TarEntry[]): Promise<Buffer> {
  return tarOf([...entries, { name: rootMark }]);
}

export function rootTarOfFiles(files: Files): Promise<Buffer> {
  return tarOfFiles({ ...files, [rootMark]: '' });
}

export function inDirectory(dir: string, files: Files): Files {
  return Object.fromEntries(Object.entries(files).map(([name, data]) => [`${dir}/${name}`, data]));
}

export function writeFiles(dir: string, files: Files): string {
  for (const [name, content] of Object.entries(files)) {
    mkdirSync(dirname(join(dir, name)), { recursive: true });
    writeFileSync(join(dir, name), content);
  }
  return dir;
}

export function compress(command: string, input: Buffer): Buffer {
  const [program, ...args] = command.split(' ');
  return execFileSync(program, [...args, '-c'], { input });
}

export function sha256(bytes: string | Buffer): string {
  return createHash('sha256').update(bytes).digest('hex');
}

export interface SampleImage {
  layers: Buffer[];
  config?: object;
  architecture?: string;
}

export function configOf(image: SampleImage): string {
  const rootfs = { type: 'layers', diff_ids: image.layers.map((layer) => `sha256:${sha256(layer)}`) };
  return JSON.stringify({
    architecture: image.architecture ?? architecture,
    os: 'linux',
    config: image.config,
    rootfs,
    history: image.layers.map(() => ({ created: mtime })),
  });
}

/** The files of an OCI layout. Several images make one for several platforms. */
export function ociLayout(...images: SampleImage[]): Files {
  const files: Files = { 'oci-layout': '{"imageLayoutVersion":"1.0.0"}' };
  const add = (type: string, bytes: string | Buffer) => {
    files[`blobs/sha256/${sha256(bytes)}`] = bytes;
    const mediaType = `application/vnd.oci.image.${type}`;
    return { mediaType, digest: `sha256:${sha256(bytes)}`, size: Buffer.byteLength(bytes) };
  };
  const manifests = images.map((image) => {
    const config = add('config.v1+json', configOf(image));
    const layers = image.layers.map((layer) => add('layer.v1.tar+gzip', gzipSync(layer)));
    const platform = { os: 'linux', architecture: image.architecture ?? architecture };
    return { ...add('manifest.v1+json', JSON.stringify({ schemaVersion: 2, config, layers })), platform };
  });
  const index = (list: object[]) => JSON.stringify({ schemaVersion: 2, manifests: list });
  files['index.json'] = index(images.length > 1 ? [add('index.v1+json', index(manifests))] : manifests);
  return files;
}

/** As Docker wrote it before version 25: a layer that occurs twice is a link to the first. */
export function dockerSave(image: SampleImage): Promise<Buffer> {
  const layers = image.layers.map((content, index): TarEntry => {
    const [name, first] = [`${index}/layer.tar`, image.layers.indexOf(content)];
    return first === index ? { name, content } : { name, type: 'symlink', linkname: `../${first}/layer.tar` };
  });
  const manifest = { Config: 'config.json', RepoTags: null, Layers: layers.map(({ name }) => name) };
  return tarOf([
    ...layers,
    { name: 'config.json', content: configOf(image) },
    { name: 'manifest.json', content: JSON.stringify([manifest]) },
  ]);
}

export function elfHeader(machine = 62): Buffer {
  const header = Buffer.alloc(64);
  header.write('\x7fELF\x02\x01\x01', 'latin1');
  header.writeUInt16LE(machine, 18);
  return header;
}

/** The text that the drivers leave in a kernel which has them built in. */
export const builtIn = {
  boot: ['virtio-mmio', 'virtio_blk', 'vmw_vsock_virtio_transport', 'EXT4-fs', 'overlayfs: '],
  dax: ['nd_pmem', 'virtio_pmem'],
};

export function vmlinux(strings: string[] = [], machine?: number): Buffer {
  const text = ['Linux version %s', `Linux version ${release} (builder)`, ...strings, ''].join('\0');
  return Buffer.concat([elfHeader(machine), Buffer.from(text)]);
}

export function bzImage(elf: Buffer, compressor: string): Buffer {
  const plainSize = Buffer.alloc(compressor === 'gzip' ? 0 : 4, 1);
  const payload = Buffer.concat([compress(compressor, elf), plainSize]);
  const setup = Buffer.alloc(1024 + 100);
  setup.writeUInt8(1, 0x1f1);
  setup.write('HdrS', 0x202);
  setup.writeUInt32LE(100, 0x248);
  setup.writeUInt32LE(payload.length, 0x24c);
  return Buffer.concat([setup, payload, Buffer.from('the decompressor and a signature')]);
}

export function kernelModule(depends = '', builtFor = release): Buffer {
  const sections = ['\0.modinfo\0', `depends=${depends}\0vermagic=${builtFor} SMP\0`].map((text) =>
    Buffer.from(text),
  );
  const header = elfHeader();
  header.writeBigUInt64LE(64n, 0x28);
  header.writeUInt16LE(sections.length, 0x3c);
  const table = Buffer.alloc(64 * sections.length);
  let offset = header.length + table.length;
  for (const [index, { length }] of sections.entries()) {
    table.writeUInt32LE(index, index * 64);
    table.writeBigUInt64LE(BigInt(offset), index * 64 + 0x18);
    table.writeBigUInt64LE(BigInt(length), index * 64 + 0x20);
    offset += length;
  }
  return Buffer.concat([header, table, ...sections]);
}
