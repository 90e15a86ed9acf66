import type { Graph, Node } from '../../model/trace';

/** `layer3[0].conv1` as `.layer3.0.conv1`, which is how `named_modules` and checkpoints spell it. */
const dotted = (text: string) =>
  `.${text.trim().toLowerCase()}`
    .replace(/[[\]'"]/g, '.')
    .replace(/\.+/g, '.')
    .replace(/\.$/, '');

/**
 * The nodes whose name, module or operation matches. Whole names come before parts of longer ones,
 * so `layer3.1` leads to that block before `layer3.10`, and a layer to its call before its weight.
 */
export function findNodes({ nodes }: Graph, query: string): Node[] {
  const needle = dotted(query);
  if (needle === '') return [];
  const tests = [
    (text: string) => text.endsWith(needle),
    (text: string) => text.includes(`${needle}.`),
    (text: string) => text.includes(needle.slice(1)),
  ];
  const rank = ({ kind, name, module, op }: Node) => {
    const texts = [name, module, op].flatMap((text) => (text === null ? [] : dotted(text)));
    const fit = tests.findIndex((test) => texts.some(test));
    const isLayersCall = kind === 'operation' || dotted(name ?? '').endsWith(needle);
    return fit < 0 ? -1 : 2 * fit + (isLayersCall ? 0 : 1);
  };
  return nodes
    .map((node) => ({ node, rank: rank(node) }))
    .filter((each) => each.rank >= 0)
    .sort((a, b) => a.rank - b.rank)
    .map(({ node }) => node);
}
