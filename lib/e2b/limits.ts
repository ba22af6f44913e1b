export interface Limits {
  /** A JSON body, or one message of a call to a guest. */
  bodyBytes: number;
  /** One upload, after decompression. */
  uploadBytes: number;
  uploadFiles: number;
  /** Commands, watches, transfers and connections to ports that are open at once. */
  streams: number;
  /** Of one sandbox. Its ports may be public, and must not take all streams. */
  portStreams: number;
  connections: number;
}

export const defaultLimits: Limits = {
  bodyBytes: 16 * 2 ** 20,
  uploadBytes: 32 * 2 ** 30,
  uploadFiles: 10_000,
  streams: 8192,
  portStreams: 1024,
  connections: 16_384,
};
