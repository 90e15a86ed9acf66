import type { Host } from '../view/host';
import { settings } from './settings';
import type { OpenTrace } from './traces';

const script = async () => (await import('built:workbench-text')).default;

export function labHost(
  { feed, selection }: OpenTrace,
  own: Pick<Host, 'view' | 'fit' | 'goTo' | 'controlsFor' | 'traceDeeply'>,
): Host {
  return { feed, selection, maxBoxes: settings.maxGraphNodes, script, ...own };
}
