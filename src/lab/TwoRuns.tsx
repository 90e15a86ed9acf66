import type { ISessionContext } from '@jupyterlab/apputils';
import { PathExt } from '@jupyterlab/coreutils';
import type { Contents } from '@jupyterlab/services';
import { signal } from '@preact/signals';
import { useEffect, useMemo, useState } from 'preact/hooks';
import { lossCurves } from '../model/comparison';
import type { ComparisonData, Place, TraceData } from '../model/trace';
import { ComparisonView, RunTag, SideBySide } from '../view/compare/ComparisonView';
import { Curves } from '../view/compare/Curves';
import { HostContext } from '../view/host';
import { Alert, Empty } from '../view/parts/Message';
import { compareIn, type Labelled } from './compare';
import { labHost } from './host';
import type { NotebookTraces } from './NotebookTraces';
import { readTraceFile } from './traceFile';
import { summaryOf } from './TraceList';
import { OpenTrace } from './traces';

/** A trace of the notebook, or the path of a file. */
type Source = OpenTrace | string;

interface Props {
  notebook: NotebookTraces;
  contents: Contents.IManager;
  goTo: (notebook: NotebookTraces, place: Place) => void;
}

/** Two of the notebook's traces, or of the trace files beside it, side by side. */
export function TwoRuns({ notebook, contents, goTo }: Props) {
  const host = useMemo(
    () =>
      labHost(new OpenTrace(), {
        view: signal('findings'),
        fit: 'panel',
        goTo: (place) => goTo(notebook, place),
      }),
    [notebook, goTo],
  );
  const files = useTraceFiles(contents, PathExt.dirname(notebook.panel.context.path));
  const traces = notebook.all.value.filter(({ feed }) => feed.trace.value?.comparison === null);
  const sources: Source[] = [...traces, ...files];
  const [chosen, choose] = useState<{ A?: Source; B?: Source }>({});
  const current = notebook.current.value;
  const b = chosen.B ?? sources.find((each) => each === current) ?? sources[0];
  const others = sources.filter((each) => each !== b);
  const a = chosen.A ?? others[b === undefined ? 0 : sources.indexOf(b)] ?? others.at(-1);
  const [first, second] = [useRun(a, contents), useRun(b, contents)];
  if (a === undefined || b === undefined) {
    return (
      <Empty title="Nothing to compare with">
        Trace another run, or put a saved <code>.gradtrace</code> file in this notebook’s folder.
      </Empty>
    );
  }
  const problem = [first, second].find((each) => typeof each === 'string');
  return (
    <HostContext.Provider value={host}>
      <div class="gv-run-pickers">
        {(['A', 'B'] as const).map((run) => (
          <label>
            <RunTag run={run} />
            <select
              aria-label={`Run ${run}`}
              value={sources.indexOf(run === 'A' ? a : b)}
              onChange={({ currentTarget: { value } }) =>
                choose({ A: a, B: b, [run]: sources[Number(value)] })
              }
            >
              {sources.map((source, index) => (
                <option value={index}>
                  {typeof source === 'string' ? PathExt.basename(source) : summaryOf(source)}
                </option>
              ))}
            </select>
          </label>
        ))}
      </div>
      {problem !== undefined && <Alert text={problem} />}
      {typeof first === 'object' && typeof second === 'object' && (
        <Compared notebook={notebook} a={first} b={second} />
      )}
    </HostContext.Provider>
  );
}

function Compared({ notebook, a, b }: { notebook: NotebookTraces; a: Labelled; b: Labelled }) {
  const [answer, setAnswer] = useState<ComparisonData | Error>();
  const kernel = useKernel(notebook.panel.sessionContext);
  useEffect(() => {
    let isWanted = true;
    const take = (next: ComparisonData | Error) => isWanted && setAnswer(next);
    setAnswer(undefined);
    if (kernel) compareIn(kernel, a, b).then(take, take);
    else take(new Error('Start this notebook’s kernel to see where the runs part.'));
    return () => void (isWanted = false);
    // eslint-disable-next-line hooks/exhaustive-deps -- a running trace is compared once it has ended
  }, [kernel, a.trace.id, a.trace.status, b.trace.id, b.trace.status]);
  const curves = useMemo(() => lossCurves(a.trace, b.trace), [a.trace, b.trace]);
  if (answer && !(answer instanceof Error)) return <ComparisonView comparison={answer} />;
  return (
    <>
      {answer && <Alert text={answer.message} />}
      <SideBySide>
        <div class="gv-compare-column">
          {!answer && (
            <p class="gv-muted" role="status">
              The kernel will say where the runs part as soon as it is free.
            </p>
          )}
          <Curves curves={curves} />
        </div>
      </SideBySide>
    </>
  );
}

function useKernel(context: ISessionContext) {
  const [kernel, setKernel] = useState(context.session?.kernel);
  useEffect(() => {
    const follow = () => setKernel(context.session?.kernel);
    context.kernelChanged.connect(follow);
    return () => void context.kernelChanged.disconnect(follow);
  }, [context]);
  return kernel;
}

function useTraceFiles(contents: Contents.IManager, folder: string): string[] {
  const [paths, setPaths] = useState<string[]>([]);
  useEffect(() => {
    const list = ({ content }: Contents.IModel) =>
      setPaths(
        (content as Contents.IModel[])
          .filter(({ type, name }) => type === 'file' && name.endsWith('.gradtrace'))
          .sort((x, y) => y.last_modified.localeCompare(x.last_modified))
          .map(({ path }) => path),
      );
    contents.get(folder).then(list, () => setPaths([]));
  }, [contents, folder]);
  return paths;
}

/** The run, or why it cannot be read; undefined while its file loads. */
function useRun(source: Source | undefined, contents: Contents.IManager) {
  const [file, setFile] = useState<{ path: string; read: TraceData | string }>();
  useEffect(() => {
    if (typeof source !== 'string') return;
    const read = ({ content }: Contents.IModel) => {
      const { trace, problem } = readTraceFile(String(content)).feed;
      return trace.peek() ?? problem.peek() ?? '';
    };
    let isWanted = true;
    void contents
      .get(source, { type: 'file', format: 'text', content: true })
      .then(read, () => 'This file cannot be read.')
      .then((read) => isWanted && setFile({ path: source, read }));
    return () => void (isWanted = false);
  }, [source, contents]);
  if (typeof source === 'object') {
    const trace = source.feed.trace.value;
    const label = trace?.cell === null ? 'Trace' : `Cell ${trace?.cell}`;
    return trace ? { label, trace } : undefined;
  }
  if (!file || file.path !== source) return undefined;
  const label = PathExt.basename(file.path);
  return typeof file.read === 'string' ? `${label}: ${file.read}` : { label, trace: file.read };
}
