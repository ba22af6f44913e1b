require('vmfork/memory');
require('vmfork/sandbox');
require('./fork.cjs')(require('vmfork'), require('vmfork/testing'));
