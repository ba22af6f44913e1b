import { checkInteger, checkOptions, checkText, outOfRange, wrongType } from '../base/arguments.js';

export interface RemoteCredentials {
  accessKeyId: string;
  secretAccessKey: string;
  sessionToken?: string;
}

export interface RemoteOptions {
  /** `s3://bucket`, or `s3://bucket/prefix`. */
  url: string;
  /** Default: AWS_ENDPOINT_URL_S3, or AWS_ENDPOINT_URL, or else Amazon's. */
  endpoint?: string;
  /** Default: AWS_REGION, or AWS_DEFAULT_REGION, or else `us-east-1`. */
  region?: string;
  /**
   * A provider of the AWS SDK fits. It is asked again each minute.
   * Default: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN.
   */
  credentials?: RemoteCredentials | (() => RemoteCredentials | Promise<RemoteCredentials>);
  /** How long a request is tried. A VM that waits for it then ends. Default: 60000. */
  timeoutMs?: number;
  /** The budget for what is fetched. Default: VMFORK_REMOTE_CACHE_MIB, or else a quarter of the store's disk. */
  cacheBytes?: number;
}

export interface RemoteSettings {
  url: string;
  /** Of the bucket, with a slash at its end. */
  base: URL;
  /** Empty, or with a slash at its end. */
  prefix: string;
  region: string;
  credentials: RemoteOptions['credentials'];
  timeoutMs: number;
  cacheBytes: number | undefined;
}

const optionNames = ['url', 'endpoint', 'region', 'credentials', 'timeoutMs', 'cacheBytes'] as const;

/** Nothing if no bucket is to be used. */
export function checkRemote(given: string | RemoteOptions | false | undefined): RemoteSettings | undefined {
  const remote = given ?? variable('VMFORK_REMOTE') ?? false;
  if (remote === false) return undefined;
  const options = checkOptions('remote', typeof remote === 'string' ? { url: remote } : remote, optionNames);
  const label = given === undefined ? 'VMFORK_REMOTE' : 'remote';
  const [, bucket, path = ''] =
    /^s3:\/\/([a-z\d][a-z\d.-]{1,61}[a-z\d])(\/.*)?$/i.exec(checkText(label, options.url)) ?? [];
  const folders = path.split('/').filter(Boolean);
  if (!bucket || path.length > 512 || folders.some((name) => /^\.\.?$|[\p{Cc}\p{Surrogate}]/u.test(name))) {
    throw outOfRange(label, 'like s3://bucket/prefix', options.url);
  }
  const region = options.region ?? variable('AWS_REGION') ?? variable('AWS_DEFAULT_REGION') ?? 'us-east-1';
  if (!/^[\w-]+$/.test(checkText('The region', region)))
    throw outOfRange('The region', 'like us-east-1', region);
  const { credentials = credentialsInEnvironment(), timeoutMs = 60_000 } = options;
  const cacheMiB = variable('VMFORK_REMOTE_CACHE_MIB');
  const {
    cacheBytes = cacheMiB && checkInteger('VMFORK_REMOTE_CACHE_MIB', Number(cacheMiB), 0, 2 ** 32) * 2 ** 20,
  } = options;
  return {
    url: ['s3:/', bucket, ...folders].join('/'),
    base: baseOf(
      bucket,
      region,
      options.endpoint ?? variable('AWS_ENDPOINT_URL_S3') ?? variable('AWS_ENDPOINT_URL'),
    ),
    prefix: folders.map((name) => `${name}/`).join(''),
    region,
    credentials:
      typeof credentials === 'function' ? credentials : credentials && checkCredentials(credentials),
    timeoutMs: checkInteger('remote.timeoutMs', timeoutMs, 1, 3_600_000),
    cacheBytes:
      cacheBytes === undefined
        ? undefined
        : checkInteger('remote.cacheBytes', cacheBytes, 0, Number.MAX_SAFE_INTEGER),
  };
}

/** No message shows a secret. */
export function checkCredentials(given: RemoteCredentials): RemoteCredentials {
  const { accessKeyId, secretAccessKey, sessionToken } = given ?? {};
  const parts = [accessKeyId, secretAccessKey, sessionToken ?? 'none'];
  if (parts.every((part) => typeof part === 'string' && /^[ -~]+$/.test(part))) {
    return { accessKeyId, secretAccessKey, sessionToken };
  }
  throw new TypeError('The credentials must have an accessKeyId and a secretAccessKey, in printable ASCII.');
}

function baseOf(bucket: string, region: string, endpoint: string | undefined): URL {
  if (endpoint === undefined) {
    const host = `s3.${region}.amazonaws.com${region.startsWith('cn-') ? '.cn' : ''}`;
    // Amazon's certificates cover no name with a dot.
    return new URL(/^[a-z\d-]+$/.test(bucket) ? `https://${bucket}.${host}/` : `https://${host}/${bucket}/`);
  }
  const url = URL.canParse(endpoint) ? new URL(endpoint) : undefined;
  if (url?.username || url?.password)
    throw new RangeError('The endpoint must hold no user or password. Give credentials.');
  if (!url || !/^https?:$/.test(url.protocol))
    throw wrongType('The endpoint', 'an http:// or https:// URL', endpoint);
  return new URL(`${url.pathname.replace(/\/?$/, '/')}${bucket}/`, url.origin);
}

function credentialsInEnvironment(): RemoteCredentials | undefined {
  const [accessKeyId, secretAccessKey] = [variable('AWS_ACCESS_KEY_ID'), variable('AWS_SECRET_ACCESS_KEY')];
  const sessionToken = variable('AWS_SESSION_TOKEN');
  return accessKeyId && secretAccessKey ? { accessKeyId, secretAccessKey, sessionToken } : undefined;
}

/** A file of variables from Windows leaves a carriage return behind each. */
function variable(name: string): string | undefined {
  return process.env[name]?.trim() || undefined;
}
