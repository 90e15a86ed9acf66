import type { Ending } from '../model/feed';
import type { TraceData } from '../model/trace';

export function download(name: string, type: string, text: string): void {
  const link = document.createElement('a');
  link.href = URL.createObjectURL(new Blob([text], { type }));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** A page that shows `trace` with the standalone workbench `script`, and fetches nothing. */
export function pageFor(trace: TraceData, script: string, ending?: Ending): string {
  const json = JSON.stringify(trace).replaceAll('<', '\\u003c');
  return `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>gradviz trace</title>
<div id="gradviz-root" data-ending="${ending ?? ''}"></div>
<script type="application/json" id="gradviz-trace">${json}</script>
<script type="module">${script}</script>
</html>
`;
}
