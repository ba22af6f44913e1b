// node scripts/api-report.mjs [--check]
// Writes api/*.api.md from the compiled declarations and api/openapi.json from the daemon's schemas, or checks that they are current.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { CompilerState, Extractor, ExtractorConfig } from '@microsoft/api-extractor';
import { describeApi } from '../dist/daemon/api/openapi.js';
import { fail, root } from './commands.mjs';

const isCheck = process.argv.includes('--check');
const manifestPath = join(root, 'package.json');
const { name, exports } = JSON.parse(readFileSync(manifestPath, 'utf8'));

const configs = Object.entries(exports)
  .filter(([, target]) => target.types)
  .map(([subpath, target]) => configFor(join(name, subpath).replace('/', '-'), join(root, target.types)));
const compilerState = CompilerState.create(configs[0], {
  additionalEntryPoints: configs.map((config) => config.mainEntryPointFilePath),
});

const results = configs.map((config) => Extractor.invoke(config, { compilerState, localBuild: !isCheck }));
const [openApiPath, openApi] = [
  join(root, 'api/openapi.json'),
  `${JSON.stringify(describeApi(), undefined, 2)}\n`,
];
if (!isCheck) writeFileSync(openApiPath, openApi);
if (
  readFileSync(openApiPath, 'utf8') !== openApi ||
  (isCheck && results.some((result) => result.apiReportChanged))
) {
  fail('the public API differs from api/. Run "npm run api", and review the change.');
}
if (!results.every((result) => result.succeeded)) fail('the declarations have the errors above.');

/**
 * @param {string} reportFileName
 * @param {string} mainEntryPointFilePath
 * @returns {ExtractorConfig}
 */
function configFor(reportFileName, mainEntryPointFilePath) {
  const compilerOptions = {
    target: 'ES2022',
    lib: ['ES2023', 'ESNext.Disposable'],
    module: 'NodeNext',
    types: ['node'],
    strict: true,
  };
  const quiet = { logLevel: 'none', addToApiReportFile: false };
  return ExtractorConfig.prepare({
    packageJsonFullPath: manifestPath,
    configObjectFullPath: undefined,
    configObject: {
      projectFolder: root,
      mainEntryPointFilePath,
      newlineKind: 'lf',
      compiler: { overrideTsconfig: { compilerOptions, files: [mainEntryPointFilePath] } },
      apiReport: {
        enabled: true,
        reportFileName,
        reportFolder: join(root, 'api'),
        reportTempFolder: join(root, 'build-ci/api'),
        // A type that a signature uses is part of the API, whether or not it is exported by name.
        includeForgottenExports: true,
      },
      messages: {
        compilerMessageReporting: { default: { logLevel: 'error' } },
        extractorMessageReporting: {
          default: { logLevel: 'error' },
          'ae-forgotten-export': quiet,
          'ae-missing-release-tag': quiet,
          'ae-undocumented': quiet,
        },
        tsdocMessageReporting: { default: quiet },
      },
    },
  });
}
