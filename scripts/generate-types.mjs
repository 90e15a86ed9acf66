// Writes the trace's TypeScript types from the Python model's JSON Schema.
// With --check, fails instead if the committed types differ.
import { execFileSync } from 'node:child_process';
import { readFileSync, writeFileSync } from 'node:fs';
import { compile } from 'json-schema-to-typescript';

const TYPES = 'src/model/trace.ts';

/** Validation fills in defaults, so the views may rely on every field that has one. */
function requireFilledFields(schema) {
  for (const definition of Object.values(schema.$defs)) {
    const filled = Object.entries(definition.properties ?? {}).filter(
      ([, each]) => 'default' in each,
    );
    definition.required = [...(definition.required ?? []), ...filled.map(([name]) => name)];
    for (const property of Object.values(definition.properties ?? {})) delete property.default;
  }
  const { TraceData, ...$defs } = schema.$defs;
  return { ...TraceData, $defs };
}

const schema = JSON.parse(
  execFileSync('python', ['-m', 'gradviz.model.schema'], { encoding: 'utf8' }),
);
const types = await compile(requireFilledFields(schema), 'TraceData', {
  additionalProperties: false,
  bannerComment: '// Generated from gradviz/model by `npm run types`. Do not edit.',
  style: { singleQuote: true, printWidth: 100 },
});

if (!process.argv.includes('--check')) {
  writeFileSync(TYPES, types);
} else if (readFileSync(TYPES, 'utf8') !== types) {
  console.error(`${TYPES} does not match gradviz/model. Run: make schema`);
  process.exitCode = 1;
}
