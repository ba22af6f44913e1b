import { VmforkError } from '../../base/errors.js';
import type { Workspace } from '../workspace.js';
import { type Context, listContext } from './context.js';
import { parseChmod } from './modes.js';
import type { Files } from './paths.js';
import { located } from './place.js';
import type { Plan, StagePlan, Step } from './plan.js';
import { emptyConfig, Settings } from './settings.js';
import { findSources, refuseRemote } from './sources.js';
import { contentOf } from './statements.js';

/** Goes through the steps without their images, so that a mistake in the last line does not wait for the RUNs before it. */
export async function rehearse(
  plan: Plan,
  context: Context,
  canRun: boolean,
  workspace: Workspace,
): Promise<void> {
  const files = await listContext(context, workspace);
  const done = new Map<StagePlan, Settings>();
  for (const stage of plan.stages) {
    const parent = stage.base.kind === 'stage' ? done.get(stage.base) : undefined;
    const settings = parent?.inherit() ?? new Settings({ ...plan.scope, isPartial: true }, emptyConfig);
    done.set(stage, settings);
    for (const step of stage.steps) {
      try {
        if (step.kind !== 'run') await check(step, settings, files);
        else if (!canRun) throw new VmforkError('UNSUPPORTED', 'RUN needs a guest. Build with buildImage.');
      } catch (error) {
        throw located(step.place, error);
      }
    }
  }
}

async function check(step: Exclude<Step, { kind: 'run' }>, settings: Settings, files: Files): Promise<void> {
  if (step.kind === 'workdir') settings.expand(step.value);
  else if (step.kind !== 'copy') settings.apply(step);
  else {
    for (const word of [step.destination, step.chown, step.chmod]) settings.expand(word);
    for (const heredoc of step.heredocs) if (!heredoc.isQuoted) settings.expandHeredoc(contentOf(heredoc));
    // The base image may set a variable, so only what has none is certain.
    if (!step.chmod.includes('$')) parseChmod(settings.expand(step.chmod));
    for (const source of step.sources) {
      const pattern = settings.expand(source);
      refuseRemote(pattern);
      if (step.from === undefined && !source.includes('$')) await findSources(files, pattern, undefined);
    }
  }
}
