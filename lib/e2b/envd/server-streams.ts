// Calls with one request and many replies. Every command is one, and Connect's handler for them would take
// a third of the gateway's time.
import type { IncomingHttpHeaders } from 'node:http';
import {
  create,
  type DescMessage,
  type DescMethodServerStreaming,
  fromBinary,
  fromJsonString,
  type MessageInitShape,
  type MessageShape,
  toBinary,
  toJsonString,
} from '@bufbuild/protobuf';
import { Code, ConnectError } from '@connectrpc/connect';
import { type Exchange, write } from '../http.js';
import { endOfStream, readOnlyMessage, toEnvelope } from './envelopes.js';
import type { Guest } from './guest.js';

export interface StreamCall<Reply> {
  guest: Guest;
  /** Aborted when the client goes, its time is up, or the call fails. */
  signal: AbortSignal;
  /** What is left of the client's time, if it has set a limit. */
  timeoutMs: number | undefined;
  /** Waits for a slow reader. */
  send(reply: Reply): Promise<void>;
}

export interface ServerStream<
  Input extends DescMessage = DescMessage,
  Output extends DescMessage = DescMessage,
> {
  method: DescMethodServerStreaming<Input, Output>;
  /** Follows each silence, so that no proxy takes the stream for dead. */
  ping: MessageInitShape<Output>;
  /** A last reply that it returns shares a write with the end of the stream. */
  run(
    input: MessageShape<Input>,
    call: StreamCall<MessageInitShape<Output>>,
  ): Promise<MessageInitShape<Output> | undefined>;
}

export interface StreamSetting {
  guest: Guest;
  maxMessageBytes: number;
  translate(error: unknown, hasBegun: boolean): ConnectError;
}

const contentType = /^application\/connect\+(?:json(?:; ?charset=utf-?8)?|(proto))$/i;
const maxTimerMs = 2 ** 31 - 1;
const defaultSilenceSeconds = 50;
const maxSilenceSeconds = 3600;

/** Lets the compiler check the parts against the method. */
export function serverStream<Input extends DescMessage, Output extends DescMessage>(
  method: DescMethodServerStreaming<Input, Output>,
  parts: Omit<ServerStream<NoInfer<Input>, NoInfer<Output>>, 'method'>,
): ServerStream {
  return { method, ...parts };
}

export async function serveStream(
  { method, ping, run }: ServerStream,
  { guest, maxMessageBytes, translate }: StreamSetting,
  exchange: Exchange,
): Promise<void> {
  const { request, response } = exchange;
  const type = contentType.exec(request.headers['content-type'] ?? '');
  if (!type) return void response.writeHead(415).end();
  const isBinary = type[1] !== undefined;
  const encode = (reply: MessageInitShape<DescMessage>): Buffer =>
    toEnvelope((isBinary ? toBinary : toJsonString)(method.output, create(method.output, reply)));

  const stop = new AbortController();
  const leave = (): void => stop.abort(exchange.signal.reason);
  let deadline: NodeJS.Timeout | undefined;
  /** Set with the first reply, since the SDKs insist that this is the start. */
  let pinger: NodeJS.Timeout | undefined;
  const begin = (): void => {
    if (response.headersSent) return;
    response.writeHead(200, { 'content-type': `application/connect+${isBinary ? 'proto' : 'json'}` });
  };
  const keepAlive = (): void => {
    if (response.writableLength === 0) response.write(encode(ping));
  };
  const send = (reply: MessageInitShape<DescMessage>): Promise<void> => {
    begin();
    pinger = pinger?.refresh() ?? setInterval(keepAlive, silenceMsOf(request.headers));
    return write(exchange, encode(reply));
  };

  exchange.signal.throwIfAborted();
  response.on('close', leave);
  try {
    const [began, limitMs] = [performance.now(), checkHeaders(request.headers)];
    if (limitMs !== undefined) {
      const expire = (): void =>
        stop.abort(new ConnectError('the operation timed out', Code.DeadlineExceeded));
      deadline = setTimeout(expire, limitMs);
    }
    const input = parse(
      method.input,
      await readOnlyMessage(exchange, maxMessageBytes, stop.signal),
      isBinary,
    );
    const timeoutMs = limitMs && limitMs - (performance.now() - began);
    const last = await run(input, { guest, signal: stop.signal, timeoutMs, send });
    begin();
    response.end(last ? Buffer.concat([encode(last), endOfStream()]) : endOfStream());
  } catch (error) {
    exchange.signal.throwIfAborted();
    const cause = stop.signal.aborted ? stop.signal.reason : error;
    stop.abort(cause);
    begin();
    response.end(endOfStream(translate(cause, pinger !== undefined)));
  } finally {
    clearTimeout(deadline);
    clearInterval(pinger);
    response.off('close', leave);
  }
}

/** As in E2B, 0 means no limit. So does one that would overflow a timer. */
export function timeoutIn(headers: IncomingHttpHeaders): string | undefined {
  const given = headers['connect-timeout-ms'];
  return given && Number(given) !== 0 && !(Number(given) > maxTimerMs) ? String(given) : undefined;
}

/** Gives the client's time limit. */
function checkHeaders(headers: IncomingHttpHeaders): number | undefined {
  if ((headers['connect-content-encoding'] || 'identity') !== 'identity') {
    throw new ConnectError('Messages cannot be compressed. Send them plain.', Code.Unimplemented);
  }
  const timeout = timeoutIn(headers);
  if (timeout === undefined) return undefined;
  if (/^\d{1,10}$/.test(timeout)) return Number(timeout);
  throw new ConnectError('Connect-Timeout-Ms must be a whole number.', Code.InvalidArgument);
}

function silenceMsOf(headers: IncomingHttpHeaders): number {
  const seconds = Number(headers['keepalive-ping-interval']) || defaultSilenceSeconds;
  return Math.min(Math.max(seconds, 1), maxSilenceSeconds) * 1000;
}

function parse(schema: DescMessage, bytes: Buffer, isBinary: boolean): MessageShape<DescMessage> {
  try {
    if (isBinary) return fromBinary(schema, bytes);
    return fromJsonString(schema, bytes.toString(), { ignoreUnknownFields: true });
  } catch (error) {
    throw ConnectError.from(error, Code.InvalidArgument);
  }
}
