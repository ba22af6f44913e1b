import { existsSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { expect, test } from 'vitest';
import { pages, readPage, root } from './pages.js';

function leadsSomewhere(page: string, link: string): boolean {
  const [path, anchor] = link.split('#');
  const target = path ? join(dirname(page), path) : page;
  if (target.startsWith('..') || !existsSync(join(root, target))) return false;
  return anchor === undefined || (target.endsWith('.md') && readPage(target).anchors.has(anchor));
}

test('every relative link leads to a file of the repository, and to a heading if it names one', () => {
  const relative = pages.flatMap(({ page, links }) =>
    links.filter((link) => !/^[a-z]+:/.test(link)).map((link) => ({ page, link })),
  );
  expect(relative.length).toBeGreaterThan(100);
  expect(relative.filter(({ page, link }) => !leadsSomewhere(page, link))).toEqual([]);
});

test('the README links to every page', () => {
  const { links } = readPage('README.md');
  const manual = pages.map(({ page }) => page).filter((page) => /^docs\/(?!results\/)/.test(page));
  expect(manual.filter((page) => !links.includes(page))).toEqual([]);
});
