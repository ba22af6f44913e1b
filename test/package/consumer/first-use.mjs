import 'vmfork/sandbox';
import 'vmfork/testing';
import { Host } from 'vmfork';
import { MemoryImage } from 'vmfork/memory';

const results = await Promise.allSettled([Host.open(), MemoryImage.open(['package.json'])]);
console.log(JSON.stringify(results.map(({ reason }) => ({ code: reason?.code, message: reason?.message }))));
