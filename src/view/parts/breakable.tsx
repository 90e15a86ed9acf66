/** Lets long code wrap after an opening bracket or before an attribute, and not in mid-word. */
export function breakable(code: string) {
  return code
    .split(/(?<=\()(?!\))|(?<=[\p{L}\d)\]])(?=\.[\p{L}_])/u)
    .map((piece, index) => [index > 0 && <wbr />, piece]);
}
