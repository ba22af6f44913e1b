import 'vmfork/memory';
import 'vmfork/sandbox';
import * as vmfork from 'vmfork';
import * as testing from 'vmfork/testing';
import fork from './fork.cjs';

await fork(vmfork, testing);
