import { readFile } from 'node:fs/promises';
import { unless } from './errors.js';

/** What advice about this machine depends on. */
export interface Distribution {
  /** `rhel` includes its rebuilds, such as Rocky Linux. */
  family: 'debian' | 'ubuntu' | 'rhel' | 'fedora' | 'other';
  /** Such as `22.04`. A rolling release has none. */
  version: string;
}

const families = ['ubuntu', 'debian', 'rhel', 'fedora'] as const;
const rpmNames: Readonly<Record<string, string>> = { 'xz-utils': 'xz', iproute2: 'iproute' };
const onlyInEpel: readonly string[] = ['dpkg'];
const ubuntuVersions: Readonly<Record<string, string>> = { focal: '20.04', jammy: '22.04', noble: '24.04' };

export async function currentDistribution(): Promise<Distribution> {
  const read = (path: string): Promise<string | undefined> =>
    readFile(path, 'utf8').catch(unless('ENOENT', 'EACCES'));
  return parseOsRelease((await read('/etc/os-release')) ?? (await read('/usr/lib/os-release')) ?? '');
}

export function parseOsRelease(text: string): Distribution {
  const field = (name: string): string => new RegExp(`^${name}=["']?([^"'\\n]*)`, 'm').exec(text)?.[1] ?? '';
  const kin = `${field('ID')} ${field('ID_LIKE')}`.split(' ');
  // Oracle Linux is a rebuild that names only Fedora as its kin.
  const family = field('ID') === 'ol' ? 'rhel' : (families.find((name) => kin.includes(name)) ?? 'other');
  // Ubuntu's derivatives have numbers of their own.
  return { family, version: ubuntuVersions[field('UBUNTU_CODENAME')] ?? field('VERSION_ID') };
}

/** Commands for root that install the counterparts of Debian's packages. There are none for an unknown family. */
export function installCommands(
  { family, version }: Distribution,
  debianPackages: readonly string[],
): string[] {
  const names = [...new Set(debianPackages)];
  if (family === 'other') return [];
  if (family === 'debian' || family === 'ubuntu') return [`apt install ${names.join(' ')}`];
  const install = `dnf install ${names.map((name) => rpmNames[name] ?? name).join(' ')}`;
  if (family === 'fedora' || !names.some((name) => onlyInEpel.includes(name))) return [install];
  const epel = `https://dl.fedoraproject.org/pub/epel/epel-release-latest-${Number.parseInt(version, 10)}.noarch.rpm`;
  return [`dnf install ${epel}`, install];
}
