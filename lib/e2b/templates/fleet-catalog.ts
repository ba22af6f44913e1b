import type { DaemonClient } from '../../daemon/client.js';
import { askShelf } from '../../fleet/calls.js';
import { ApiError } from '../context.js';
import { type Catalog, newTemplate, type Template } from './catalog.js';

const maxTries = 100;

/** A fleet's templates. Each call reads the database anew, and a write succeeds only on the revision that it read. */
export class FleetCatalog implements Catalog {
  readonly #daemon: DaemonClient;

  constructor(daemon: DaemonClient) {
    this.#daemon = daemon;
  }

  async count(): Promise<number> {
    return (await askShelf(this.#daemon, 'counts', {})).templates;
  }

  async list(): Promise<Template[]> {
    return (await askShelf(this.#daemon, 'templates', {})).map(({ record }) => record as Template);
  }

  async find(word: string): Promise<Template | undefined> {
    return (await askShelf(this.#daemon, 'templates', { word }))[0]?.record as Template | undefined;
  }

  async add(name: string): Promise<Template> {
    const record = newTemplate(name);
    return (await askShelf(this.#daemon, 'addTemplate', { id: record.id, name, record })).record as Template;
  }

  async change(template: Template, edit: (latest: Template) => void): Promise<void> {
    const { id } = template;
    for (let tries = 0; tries < maxTries; tries++) {
      const [found] = await askShelf(this.#daemon, 'templates', { word: id });
      edit(Object.assign(template, found?.record));
      if (!found) return;
      const { revision } = found;
      if ((await askShelf(this.#daemon, 'saveTemplate', { id, revision, record: template })).saved) return;
    }
    throw new ApiError(429, 'Too many requests are changing this template. Try again.');
  }

  async remove({ id }: Template): Promise<void> {
    await askShelf(this.#daemon, 'removeTemplate', { id });
  }
}
