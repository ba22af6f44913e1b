import type { HandlerContext } from '@connectrpc/connect';

const defaultSeconds = 50;
const maxSeconds = 3600;

/** Adds `ping` after each silence, so that no proxy takes the stream for dead. The call's signal ends the source. */
export async function* withKeepalive<Message>(
  source: AsyncIterator<Message, void>,
  ping: Message,
  { requestHeader }: HandlerContext,
): AsyncGenerator<Message, void> {
  const seconds = Number(requestHeader.get('keepalive-ping-interval')) || defaultSeconds;
  const silenceMs = Math.min(Math.max(seconds, 1), maxSeconds) * 1000;
  let hasBegun = false;
  for (let next = source.next(); ; ) {
    let timer: NodeJS.Timeout | undefined;
    const result = await new Promise<IteratorResult<Message, void> | undefined>((resolve, reject) => {
      // The SDKs insist that the first message is the start.
      if (hasBegun) timer = setTimeout(resolve, silenceMs, undefined);
      next.then(resolve, reject);
    }).finally(() => clearTimeout(timer));
    if (result?.done) return;
    hasBegun = true;
    yield result ? result.value : ping;
    if (result) next = source.next();
  }
}
