import type { ComponentChildren } from 'preact';

interface Props {
  title: ComponentChildren;
  readout: string;
  children: ComponentChildren;
}

export function Figure({ title, readout, children }: Props) {
  return (
    <figure class="gv-figure">
      <figcaption>
        <b>{title}</b> <span class="gv-muted gv-nowrap">{readout}</span>
      </figcaption>
      {children}
    </figure>
  );
}
