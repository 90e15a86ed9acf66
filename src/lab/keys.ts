// Shares the keyboard between JupyterLab and a view that has the focus.

const NO_SHORTCUTS = 'data-lm-suppress-shortcuts';
const EDITING_KEYS = /^([acvxyz]|backspace|delete|home|end|arrow.*)$/;

/** Unmodified keys are a view's: in a notebook, `x` would cut the cell, and an arrow leave it. */
function isForView({ key, ctrlKey, metaKey, altKey, shiftKey }: KeyboardEvent, target: Element) {
  const field = target.matches(':read-write') ? (target as HTMLInputElement) : null;
  if (key === 'Escape') return field?.type === 'search' && field.value !== '';
  if (/^F\d+$/.test(key)) return false;
  if (key === 'Enter' && shiftKey) return field !== null;
  if (!ctrlKey && !metaKey && !altKey) return true;
  const opensPalette = shiftKey && key.toLowerCase() === 'c';
  return field !== null && !opensPalette && EDITING_KEYS.test(key.toLowerCase());
}

/** The target of a key that was pressed in a view, a widget's included. */
function targetInView({ target }: KeyboardEvent): Element | null {
  return target instanceof Element && target.closest('.gv-root') ? target : null;
}

export function shareKeys(): void {
  let claimed: Element | null = null;

  // Before JupyterLab sees the key. Its shortcuts select `:focus`, so marking an ancestor is no use.
  const claim = (event: KeyboardEvent) => {
    const target = targetInView(event);
    claimed?.removeAttribute(NO_SHORTCUTS);
    claimed = target && isForView(event, target) ? target : null;
    claimed?.setAttribute(NO_SHORTCUTS, '');
  };
  window.addEventListener('keydown', claim, { capture: true });
  // JupyterLab would cancel Undo in a search box, in favour of the notebook's own.
  const shield = (event: Event) => event.target === claimed && event.stopPropagation();
  window.addEventListener('beforeinput', shield, { capture: true });

  // After everyone else has. As from an editor, Escape leads to the cell, where commands work.
  window.addEventListener('keydown', (event) => {
    if (event.key !== 'Escape' || event.defaultPrevented || claimed) return;
    targetInView(event)?.closest<HTMLElement>('.jp-Cell')?.focus({ preventScroll: true });
  });
}
