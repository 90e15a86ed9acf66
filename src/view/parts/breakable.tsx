/** A browser would wrap at the hyphen of `1e-8`. */
function numbersWhole(code: string) {
  return code
    .split(/(\d[eE]-\d)/)
    .map((piece, index) => (index % 2 ? <span class="gv-nowrap">{piece}</span> : piece));
}

/** Lets long code wrap after an opening bracket or after a long name, and not in mid-word. */
export function breakable(code: string) {
  return code
    .split(/(?<=\()(?!\))|(?<=[\p{L}\d_]{6}|[)\]])(?=\.[\p{L}_])/u)
    .map((piece, index) => [index > 0 && <wbr />, numbersWhole(piece)]);
}
