/** Lets long code wrap after an opening bracket or after a long name, and not in mid-word. */
export function breakable(code: string) {
  return code
    .split(/(?<=\()(?!\))|(?<=[\p{L}\d_]{6}|[)\]])(?=\.[\p{L}_])/u)
    .map((piece, index) => [index > 0 && <wbr />, piece]);
}
