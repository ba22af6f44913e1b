/** What numbered names start with. A name has at most 255 characters, and grows with each generation. */
export function stemOf(name: string): string {
  return [...name].slice(-240).join('');
}

/** Fills the gaps of `wanted` with `stem-1`, `stem-2` and so on, passing over the names in use. */
export function numbered(
  wanted: readonly (string | undefined)[],
  stem: string,
  inUse: Iterable<string | null | undefined>,
): string[] {
  const taken = new Set([...inUse, ...wanted]);
  let number = 1;
  return wanted.map((name) => {
    while (taken.has(`${stem}-${number}`)) number++;
    return name ?? `${stem}-${number++}`;
  });
}
