// workbench.js: the widget imports it, and an exported page runs it.
import { signal } from '@preact/signals';
import { isEnding, TraceFeed, UNFINISHED } from '../model/feed';
import { Selection, type View } from '../model/selection';
import { mountWorkbench } from '../view/mount';

export { renderWidget } from '../widget/adapter';

function showPage(root: HTMLElement, json: string): void {
  const feed = new TraceFeed();
  try {
    feed.load(JSON.parse(json));
  } catch {
    feed.problem.value = 'This trace is malformed: it is not complete JSON.';
  }
  feed.stall(isEnding(root.dataset.ending) ? root.dataset.ending : UNFINISHED);
  root.classList.add('gv-whole-page');
  const view = signal<View>('findings');
  mountWorkbench(root, { feed, selection: new Selection(feed), view, fit: 'panel' });
}

const root = document.querySelector<HTMLElement>('div#gradviz-root');
const data = document.querySelector('script#gradviz-trace[type="application/json"]');
if (root && data) showPage(root, data.textContent);
