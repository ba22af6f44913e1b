import { domainToASCII } from 'node:url';
import { outOfRange } from '../base/arguments.js';

export interface NameEntry {
  /** 'example.com', '*.example.com' or '*', in lower-case ASCII. */
  pattern: string;
  port: number | undefined;
}

const maxNameLength = 253;
const labels = /^[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*$/;

/** Whether an entry of `allow` or `deny` is meant as a name. The rest are judged as addresses. */
export function isNameEntry(entry: unknown): entry is string {
  return typeof entry === 'string' && !/^[\d.]*([/:\s]|$)/.test(entry) && !/:.*:/.test(entry);
}

export function isHostName(name: string): boolean {
  return name.length <= maxNameLength && labels.test(name);
}

export function parseNameEntry(entry: string, name = 'entry'): NameEntry {
  const [, host = '', portText] = /^([^:]+)(?::(\d{1,5}))?$/.exec(entry) ?? [];
  const port = portText === undefined ? undefined : Number(portText);
  const pattern = host === '*' ? host : patternOf(host);
  if (pattern && port !== 0 && (port ?? 0) <= 65535) return { pattern, port };
  const expected =
    "a host name with an optional port, such as 'pypi.org', '*.example.com' or 'github.com:443' " +
    "('*' stands only for all that comes before a dot)";
  throw outOfRange(name, expected, entry);
}

function patternOf(host: string): string | undefined {
  const wildcard = host.startsWith('*.') ? '*.' : '';
  const written = host.slice(wildcard.length);
  // domainToASCII would cut a path off, undo escapes and skip tabs, and so hide a mistake.
  if (/[^\w.\u00a1-\uffff-]/.test(written)) return undefined;
  const ascii = domainToASCII(written).replace(/\.$/, '');
  // It also turns '0x7f.1' into an address.
  return isHostName(ascii) && !/(^|\.)\d+$/.test(ascii) ? wildcard + ascii : undefined;
}

/** Every pattern that covers a name which a guest has asked for. A wildcard needs at least one label. */
export function patternsCovering(name: string): string[] {
  if (!isHostName(name)) return [];
  const parents = Array.from(name.matchAll(/\./g), ({ index }) => `*${name.slice(index)}`);
  return [name, ...parents, '*'];
}
