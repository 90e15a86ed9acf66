const PATHS = {
  error: 'M5.3 1.5h5.4l3.8 3.8v5.4l-3.8 3.8H5.3l-3.8-3.8V5.3zM5.7 5.7l4.6 4.6M10.3 5.7l-4.6 4.6',
  warning: 'M8 2l6.5 11.8h-13zM8 6.5v3.2M8 11.7v.1',
  note: 'M8 1.5a6.5 6.5 0 100 13 6.5 6.5 0 000-13zM8 7.3v4M8 4.8v.1',
  ok: 'M8 1.5a6.5 6.5 0 100 13 6.5 6.5 0 000-13zM5 8.2l2.1 2.1L11 6.2',
  unknown: 'M8 1.5a6.5 6.5 0 100 13 6.5 6.5 0 000-13zM5.3 8h5.4',
  running: 'M8 1.5A6.5 6.5 0 111.5 8',
  stopped: 'M8 1.5a6.5 6.5 0 100 13 6.5 6.5 0 000-13zM6.3 5.7v4.6M9.7 5.7v4.6',
  falling: 'M1.5 4l4.5 5 2.7-2.5L14 12M14 8v4h-4',
  flat: 'M1 8l2-1.7 2.7 3.4L8 8h6.5M12 5.5L14.5 8 12 10.5',
  rising: 'M1.5 12L6 7l2.7 2.5L14 4M14 8V4h-4',
  undecided: 'M1.5 9.5l3-3.5 3.5 4.5 3.5-4.5 3 3.5',
  plus: 'M8 3v10M3 8h10',
  minus: 'M3 8h10',
  fit: 'M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10',
  close: 'M4 4l8 8M12 4l-8 8',
  download: 'M8 2.5v8M4.7 7.3L8 10.6l3.3-3.3M3 13.5h10',
  compare: 'M2 3h4.5v10H2zM9.5 3H14v10H9.5z',
  expand: 'M9.5 2.5h4v4M13.5 2.5L8 8M6.5 3.5h-4v10h10v-4',
};

export type IconName = keyof typeof PATHS;

export function Icon({ name }: { name: IconName }) {
  return (
    <svg class={`gv-icon gv-icon-${name}`} viewBox="0 0 16 16" aria-hidden="true">
      <path d={PATHS[name]} />
    </svg>
  );
}

interface ButtonProps {
  icon: IconName;
  label: string;
  pressed?: boolean;
  onClick: () => void;
}

export function IconButton({ icon, label, pressed, onClick }: ButtonProps) {
  return (
    <button
      type="button"
      class="gv-icon-button"
      aria-label={label}
      aria-pressed={pressed}
      title={label}
      onClick={onClick}
    >
      <Icon name={icon} />
    </button>
  );
}
