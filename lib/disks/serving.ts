export { MappedImage } from './mapped.js';
export { ServedDrive } from './served.js';
export { DiskServer } from './server.js';
