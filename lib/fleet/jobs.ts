import PgBoss from 'pg-boss';
import { reporting } from '../base/diagnostics.js';
import type { Bucket } from './bucket.js';
import type { BuildJob } from './calls.js';
import type { Database } from './tables/database.js';

const sweepQueue = 'sweep';
const buildQueue = 'build';
/** Far longer than any upload, or any start that has looked a name up. */
const sweepGraceMs = 3_600_000;

/** Work that any one host may do, in pg-boss's queues. */
export class Jobs {
  readonly #boss: PgBoss;

  private constructor(boss: PgBoss) {
    this.#boss = boss;
  }

  static async start(db: Database, bucket: Bucket): Promise<Jobs> {
    const boss = new PgBoss({
      schema: 'vmfork_jobs',
      db: { executeSql: async (sql, values = []) => ({ rows: await db.query(sql, ...values) }) },
    });
    boss.on('error', reporting('running the job queue'));
    const jobs = new Jobs(boss);
    try {
      // pg-boss makes its tables with DDL that deadlocks when several hosts start at once.
      await db.exclusively(async () => {
        await boss.start();
        await boss.createQueue(sweepQueue, { name: sweepQueue, policy: 'stately', expireInSeconds: 3600 });
        await boss.createQueue(buildQueue, { name: buildQueue, expireInSeconds: 60, retryLimit: 10 });
        await boss.schedule(sweepQueue, '*/10 * * * *');
      });
      await boss.work(sweepQueue, { pollingIntervalSeconds: 10 }, async () => {
        await forgetOld(db)
          .then(() => bucket.sweep(sweepGraceMs))
          .catch(reporting('sweeping the bucket'));
      });
      return jobs;
    } catch (error) {
      await jobs.close();
      throw error;
    }
  }

  async queueBuild(build: Omit<BuildJob, 'id'>): Promise<void> {
    await this.#boss.send(buildQueue, build);
  }

  countBuilds(): Promise<number> {
    return this.#boss.getQueueSize(buildQueue);
  }

  async takeBuild(): Promise<BuildJob | undefined> {
    const [job] = await this.#boss.fetch<Omit<BuildJob, 'id'>>(buildQueue);
    return job && { ...job.data, id: job.id };
  }

  async acceptBuild(id: string): Promise<void> {
    await this.#boss.complete(buildQueue, id);
  }

  close(): Promise<void> {
    return this.#boss.stop({ graceful: false });
  }
}

/** The lineage keeps their history. */
export async function forgetOld(db: Database): Promise<void> {
  await db.query(`DELETE FROM vmfork.sandboxes WHERE ended_at < now() - interval '7 days'`);
  await db.query(`DELETE FROM vmfork.hosts WHERE state = 'dead' AND lease_ends < now() - interval '1 day'`);
  await db.query('DELETE FROM vmfork.checkpoints WHERE expires_at < now()');
  await db.query(`DELETE FROM vmfork.parts WHERE created_at < now() - interval '1 day'
    AND NOT EXISTS (SELECT FROM vmfork.files WHERE files.blob = parts.blob)`);
}
