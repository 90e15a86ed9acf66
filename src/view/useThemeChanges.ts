import { useEffect, useState } from 'preact/hooks';

/** Changes whenever the page's theme may have: a canvas does not follow CSS by itself. */
export function useThemeChanges(): number {
  const [changes, setChanges] = useState(0);
  useEffect(() => {
    const count = () => setChanges((old) => old + 1);
    const observer = new MutationObserver(count);
    observer.observe(document.body, { attributeFilter: ['data-jp-theme-name'] });
    const scheme = matchMedia('(prefers-color-scheme: dark)');
    scheme.addEventListener('change', count);
    // JupyterLab names the new theme before its style sheet has loaded.
    document.body.addEventListener('load', count, true);
    return () => {
      observer.disconnect();
      scheme.removeEventListener('change', count);
      document.body.removeEventListener('load', count, true);
    };
  }, []);
  return changes;
}
