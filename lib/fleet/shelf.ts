// The gateways' templates, in the database, and their builds, in the queue.
import type { Handlers, ShelfCalls } from './calls.js';
import type { Jobs } from './jobs.js';
import type { Membership } from './membership.js';
import type { Queries } from './tables/database.js';

export function shelfCallsOf(db: Queries, jobs: Jobs, membership: Membership): Handlers<ShelfCalls> {
  const run = (sql: string, ...values: unknown[]): Promise<object> =>
    db.query(sql, ...values).then(() => ({}));
  return {
    async counts() {
      const [row] = await db.query<{ count: number }>('SELECT count(*)::integer FROM vmfork.templates');
      return { templates: row?.count ?? 0, queuedBuilds: await jobs.countBuilds() };
    },

    templates: (_call, { word }) =>
      db.query(
        `SELECT record, revision FROM vmfork.templates WHERE $1::text IS NULL OR id = $1 OR name = $1
          ORDER BY id = $1 DESC, created_at DESC`,
        word,
      ),

    async addTemplate(_call, { id, name, record }) {
      const sql = `INSERT INTO vmfork.templates (id, name, record) VALUES ($1, $2, $3)
        ON CONFLICT (name) DO UPDATE SET name = $2 RETURNING record`;
      return (await db.query<{ record: object }>(sql, id, name, record))[0] as { record: object };
    },

    async saveTemplate(_call, { id, revision, record }) {
      const sql = `UPDATE vmfork.templates SET record = $3, revision = revision + 1
        WHERE id = $1 AND revision = $2 RETURNING id`;
      return { saved: (await db.query(sql, id, revision, record)).length > 0 };
    },

    removeTemplate: (_call, { id }) => run('DELETE FROM vmfork.templates WHERE id = $1', id),

    putPart: (_call, { blob, index, base64 }) =>
      run('INSERT INTO vmfork.parts VALUES ($1, $2, $3)', blob, index, Buffer.from(base64, 'base64')),

    async getPart(_call, { blob, index }) {
      const sql = 'SELECT bytes FROM vmfork.parts WHERE blob = $1 AND index = $2';
      return { base64: (await db.query<{ bytes: Buffer }>(sql, blob, index))[0]?.bytes.toString('base64') };
    },

    putFile: (_call, { template, path, value, blob }) =>
      run(
        `INSERT INTO vmfork.files SELECT id, $2, $3, $4 FROM vmfork.templates WHERE id = $1
          ON CONFLICT (template, path) DO UPDATE SET value = $3, blob = $4, touched_at = now()`,
        ...[template, path, JSON.stringify(value), blob],
      ),

    async getFile(_call, { template, path, touch }) {
      const [file] = await db.query<{ value: unknown; blob: string | null; ageMs: number }>(
        `WITH touched AS (UPDATE vmfork.files SET touched_at = now() WHERE $3 AND template = $1 AND path = $2)
        SELECT value, blob, 1000 * extract(epoch FROM now() - touched_at)::float8 AS "ageMs"
          FROM vmfork.files WHERE template = $1 AND path = $2`,
        ...[template, path, touch],
      );
      return { file };
    },

    removeFiles: (_call, { template, prefix, olderThanMs }) =>
      run(
        `DELETE FROM vmfork.files
          WHERE template = $1 AND starts_with(path, $2) AND touched_at <= now() - $3 * interval '1 ms'`,
        ...[template, prefix, olderThanMs],
      ),

    queueBuild: (_call, build) => jobs.queueBuild(build).then(() => ({})),

    async takeBuild() {
      membership.checkDatabase();
      const ready = await db.query(
        `SELECT FROM vmfork.hosts WHERE id = $1 AND state = 'ready'`,
        membership.id,
      );
      return { job: ready.length > 0 ? await jobs.takeBuild() : undefined };
    },

    acceptBuild: (_call, { job }) => jobs.acceptBuild(job).then(() => ({})),
  };
}
