import { readFileSync } from 'node:fs';

const doc = readFileSync(new URL('../../docs/sandboxes.md', import.meta.url), 'utf8');
const section = doc.slice(doc.indexOf('### Reseeding Python'));
const block = (language) => new RegExp(`\`\`\`${language}\\n(.*?)\`\`\``, 's').exec(section)[1];

/** As the manual prints it. */
export const reseedRecipe = { hook: block('sh'), python: block('python') };
