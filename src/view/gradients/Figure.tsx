import type { ComponentChildren } from 'preact';

interface Props {
  title: ComponentChildren;
  readout: ComponentChildren;
  children: ComponentChildren;
}

export function Figure({ title, readout, children }: Props) {
  return (
    <figure class="gv-figure">
      <figcaption>
        <b>{title}</b> <span class="gv-muted">{readout}</span>
      </figcaption>
      {children}
    </figure>
  );
}
