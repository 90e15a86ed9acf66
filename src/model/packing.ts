// Format 2, in which the bulk of a trace is one compressed text. See docs/format.md.
import { strFromU8, strToU8, Unzlib, zlibSync } from 'fflate';
import type { TraceData } from './trace';

export const PACKED_FORMAT = 2;
const MAX_PACKED = 4 * 2 ** 20;
const MAX_BYTES = 64 * 2 ** 20;
const MAX_VALUES = 3_000_000;
// DEFLATE expands up to a thousandfold, so the limits are checked after every small piece.
const PIECE = 4096;
const [COMMA, BRACKET, BRACE] = strToU8(',[{');

type Json = Record<string, unknown>;

export class TooLarge extends Error {}

/** Graphs stay in rows, which is larger than what the kernel writes and needs no code. */
export function pack({ findings, ...trace }: TraceData): Json {
  const isBulky = ([name, value]: [string, unknown]) =>
    typeof value === 'object' && name !== 'blind_spots';
  const entries = Object.entries(trace);
  const fields = Object.fromEntries(entries.filter(isBulky));
  const content = strToU8(JSON.stringify({ fields, graphs: findings.map(({ graph }) => graph) }));
  sizeCheck()(content);
  return {
    ...Object.fromEntries(entries.filter((entry) => !isBulky(entry))),
    format: PACKED_FORMAT,
    findings: findings.map((each) => ({ ...each, graph: null })),
    packed: btoa(strFromU8(zlibSync(content), true)),
  };
}

/** The plain trace, still to be validated. It throws if the packed part is damaged or too large. */
export function unpack({ packed, findings = [], ...head }: Json): Json {
  const { fields, graphs } = JSON.parse(inflate(packed as string)) as {
    fields: Json;
    graphs: (Json | null)[];
  };
  const trace = { ...head, ...fields };
  return {
    ...trace,
    format: 1,
    graph: byRow(trace.graph as Json | null | undefined),
    findings: (findings as Json[]).map((each, at) => ({ ...each, graph: byRow(graphs[at]) })),
  };
}

/** A value takes far more memory than its few bytes of JSON, so values are counted too. */
function sizeCheck() {
  let [bytes, values] = [0, 0];
  return (piece: Uint8Array) => {
    bytes += piece.length;
    for (let at = 0; at < piece.length; at++) {
      const byte = piece[at];
      if (byte === COMMA || byte === BRACKET || byte === BRACE) values++;
    }
    if (bytes > MAX_BYTES || values > MAX_VALUES) throw new TooLarge();
  };
}

function inflate(base64: string): string {
  if (base64.length > MAX_PACKED) throw new TooLarge();
  const [input, decoder, check] = [strToU8(atob(base64), true), new TextDecoder(), sizeCheck()];
  let text = '';
  const stream = new Unzlib((piece, isLast) => {
    check(piece);
    text += decoder.decode(piece, { stream: !isLast });
  });
  for (let at = 0; at < input.length; at += PIECE) {
    stream.push(input.subarray(at, at + PIECE), at + PIECE >= input.length);
  }
  return text;
}

function byRow(graph: Json | null | undefined): Json | null {
  if (!graph) return null;
  return {
    ...graph,
    nodes: rows(graph.nodes),
    edges: rows(graph.edges),
    places: rows(graph.places),
  };
}

/** A column named "+id" holds the differences between ids. Null stands for a field that is absent. */
function rows(table: unknown): unknown {
  if (typeof table !== 'object' || Array.isArray(table)) return table;
  const fields: [string, unknown][][] = [];
  for (const [key, column] of Object.entries(table as Record<string, unknown[]>)) {
    const name = key.replace(/^\+/, '');
    let last = 0;
    column.forEach((value, at) => {
      const row = (fields[at] ??= []);
      if (value !== null) row.push([name, name === key ? value : (last += Number(value))]);
    });
  }
  return fields.map((row): unknown => Object.fromEntries(row));
}
