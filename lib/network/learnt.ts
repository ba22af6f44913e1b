export interface LearntAddress {
  /** What the guest asked for, in lower case and without a final dot. */
  readonly name: string;
  readonly address: string;
}

/** The answers that a guest has had, and may still hold. Plain frozen data. */
export type LearntAddresses = readonly LearntAddress[];
