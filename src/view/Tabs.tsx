import type { View } from '../model/selection';

export const VIEW_NAMES: Record<View, string> = {
  findings: 'Findings',
  graph: 'Graph',
  versions: 'Versions',
  nonfinite: 'NaN path',
  gradients: 'Gradients',
  memory: 'Memory',
};

interface Props {
  id: string;
  views: readonly View[];
  current: View;
  onChoose: (view: View) => void;
}

export function Tabs({ id, views, current, onChoose }: Props) {
  const onKeyDown = (event: KeyboardEvent) => {
    const at = views.indexOf(current);
    const moves: Record<string, number> = {
      ArrowLeft: at - 1,
      ArrowRight: (at + 1) % views.length,
      Home: 0,
      End: -1,
    };
    const next = views.at(moves[event.key] ?? views.length);
    if (!next) return;
    event.preventDefault();
    onChoose(next);
    const list = event.currentTarget as HTMLElement;
    list.querySelectorAll('button')[views.indexOf(next)]?.focus();
  };
  return (
    <div class="gv-tabs" role="tablist" aria-label="Views" onKeyDown={onKeyDown}>
      {views.map((view) => (
        <button
          key={view}
          type="button"
          role="tab"
          aria-selected={view === current}
          aria-controls={`${id}-${view}`}
          tabIndex={view === current ? 0 : -1}
          onClick={() => onChoose(view)}
        >
          {VIEW_NAMES[view]}
        </button>
      ))}
    </div>
  );
}
