/** Immutable directories of files that builds share, each under a key: a kind, its format's version and a hash. */
export interface BuildCache {
  /** Gives a directory of this build's own with an entry's files in it, if there is such an entry. */
  take(key: string, names: readonly string[]): Promise<string | undefined>;
  /**
   * Publishes files of `dir`, and gives the directory to use, which is another if the entry was there.
   * The entries in `needs` are kept for as long as this one is in use.
   */
  share(key: string, dir: string, names: readonly string[], needs?: readonly string[]): Promise<string>;
  discard(key: string): Promise<void>;
}
