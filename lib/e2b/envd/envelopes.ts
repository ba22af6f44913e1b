// Connect's framing of streams: a byte of flags, a big-endian 32-bit length, and the message.
import { Code, ConnectError } from '@connectrpc/connect';
import type { Exchange } from '../http.js';

const prefixBytes = 5;
const compressedFlag = 1;
const endFlag = 2;

export function toEnvelope(message: string | Uint8Array, flags = 0): Buffer {
  const length = Buffer.byteLength(message);
  const envelope = Buffer.allocUnsafe(prefixBytes + length);
  envelope.writeUInt32BE(length, envelope.writeUInt8(flags));
  if (typeof message === 'string') envelope.write(message, prefixBytes);
  else envelope.set(message, prefixBytes);
  return envelope;
}

/** It is JSON, whatever the messages are. */
export function endOfStream(failure?: ConnectError): Buffer {
  if (!failure) return toEnvelope('{}', endFlag);
  const code = Code[failure.code].replace(/\B[A-Z]/g, '_$&').toLowerCase();
  return toEnvelope(JSON.stringify({ error: { code, message: failure.rawMessage } }), endFlag);
}

/** Gives the one message of a request. After a refusal, the rest of the body is discarded. */
export function readOnlyMessage(
  { request }: Exchange,
  maxBytes: number,
  signal: AbortSignal,
): Promise<Buffer> {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const chunks: Buffer[] = [];
    let received = 0;
    let expected: number | undefined;
    const detach = (): void => {
      request.off('data', onData).off('end', onEnd);
      signal.removeEventListener('abort', onAbort);
    };
    const refuse = (problem: string, code: Code): void => {
      detach();
      reject(new ConnectError(problem, code));
    };
    const onAbort = (): void => {
      detach();
      reject(signal.reason);
    };
    const onData = (chunk: Buffer): void => {
      chunks.push(chunk);
      received += chunk.length;
      if (received < prefixBytes) return;
      expected ??= Buffer.concat(chunks, prefixBytes).readUInt32BE(1);
      if (expected > maxBytes) {
        refuse(`A message may have ${maxBytes} bytes. Send it in parts.`, Code.ResourceExhausted);
      } else if (received > prefixBytes + expected) {
        refuse('This call takes one message, but got more.', Code.Unimplemented);
      }
    };
    const onEnd = (): void => {
      const body = Buffer.concat(chunks);
      // HTTP/2 ends the body of a request that was reset as if it were whole.
      if (request.aborted) refuse('The client has cancelled the call.', Code.Canceled);
      else if (received === 0) refuse('This call takes one message, but got none.', Code.Unimplemented);
      else if (received - prefixBytes !== expected) refuse('The message is cut short.', Code.InvalidArgument);
      else if (body.readUInt8() & (compressedFlag | endFlag)) {
        refuse('The message is marked as compressed or as an end. Send it plain.', Code.InvalidArgument);
      } else {
        detach();
        resolve(body.subarray(prefixBytes));
      }
    };
    request.on('data', onData).on('end', onEnd);
    signal.addEventListener('abort', onAbort);
  });
}
