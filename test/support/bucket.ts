export { BucketProxy } from '../../dist/bench/remote/proxy.js';
export { startBucket, whyNoBucket } from '../../dist/bench/remote/seaweed.js';
