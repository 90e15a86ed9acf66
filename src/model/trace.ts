// Generated from gradviz/model by `npm run types`. Do not edit.

/**
 * `plan` indexes the packed entries. `prints` has two for each: of its value, and of its gradient.
 *
 * @minItems 4
 */
export type StepPrints = [unknown, unknown, unknown, unknown, ...unknown[]];

/**
 * Everything known about one trace.
 *
 * `status` is that of the user's code, and `error` the exception that ended it. `fault` is set
 * when gradviz itself failed and stopped tracing. `graph` and `timelines` show an ordinary step.
 * `started` is in seconds since the epoch. `program` is the file or module that `gradviz run` ran.
 * One process of a `job` has a `rank` among `world_size`; their merge has no rank of its own.
 * `attempt` counts the job's restarts.
 * `unseen_backward_calls` ran while the trace did, but out of its sight, as on another thread.
 * A deep trace that has ended sums up its `recording`. One with a `comparison` holds nothing else.
 */
export interface TraceData {
  format: 1;
  id: string;
  status: 'failed' | 'finished' | 'interrupted' | 'running';
  started: number;
  seconds: number;
  cell: number | null;
  cell_id: string | null;
  torch_version: string | null;
  steps: number;
  operations: number;
  backward_calls: number;
  error: string | null;
  fault: string | null;
  findings: Finding[];
  ignored: number;
  blind_spots: string[];
  graph: Graph | null;
  timelines: Timeline[];
  history: History;
  program: string | null;
  job: string | null;
  rank: number | null;
  world_size: number | null;
  attempt: number;
  missing_ranks: number[];
  unseen_backward_calls: number;
  failed_rules: FailedRule[];
  health: Health;
  recording: RecordingSummary | null;
  memory: Memory | null;
  setup: Setup | null;
  fingerprints: Fingerprints | null;
  comparison: ComparisonData | null;
}
/**
 * One root cause.
 *
 * `id` is stable while the trace runs. In `title`, `label`, `notes`, `help` and related labels,
 * backticks enclose the user's code. `label` goes under the culprit's span. `culprit_node`,
 * `focus` (the few nodes that explain the finding) and each `node` are ids in `graph`.
 * In a job of several processes, the evidence is that of `rank`. After a merge, `ranks` all had
 * the fault, and `received_by` only got its non-finite values from them.
 * For the merge, non-finite values that another rank could have sent `may_be_received`, and
 * `unexplained_error` is an exception whose cause no rule found.
 */
export interface Finding {
  id: string;
  kind: string;
  severity: 'error' | 'note' | 'warning';
  title: string;
  phase: ('backward' | 'forward' | 'input' | 'update') | null;
  step: number;
  count: number;
  names: string[];
  culprit: Place;
  label: string;
  related: Related[];
  notes: string[];
  help: string[];
  fixes: Fix[];
  graph: Graph | null;
  culprit_node: number | null;
  focus: number[];
  timelines: Timeline[];
  path: PathStop[];
  rank: number | null;
  ranks: number[];
  received_by: number[];
  may_be_received?: boolean;
  unexplained_error?: string;
}
/**
 * A span on one line of the user's own code.
 *
 * `file` is null in a notebook cell. `line` counts from 1 as the editor shows it. `source` is
 * that whole line, and `column` and `end_column` index its Unicode code points from 0.
 * `library` is innermost last. A finding's places say where `inside` a package the call was made, if it was.
 * A place `is_outdated` if its file had changed since it was loaded.
 */
export interface Place {
  file: string | null;
  cell: number | null;
  cell_id: string | null;
  line: number | null;
  source: string;
  column: number | null;
  end_column: number | null;
  function: string | null;
  module: string | null;
  library: LibraryFrame[];
  inside?: PackageLine;
  is_outdated?: boolean;
}
/**
 * A frame of library code that ran beneath the user's line.
 */
export interface LibraryFrame {
  file: string;
  line: number | null;
  function: string;
}
/**
 * The span in an installed package, other than torch, at which a call was made.
 */
export interface PackageLine {
  package: string;
  version: string | null;
  file: string;
  line: number | null;
  function: string;
  source: string;
  column: number | null;
  end_column: number | null;
}
/**
 * A place that plays a part in a finding, such as "saved", "carried", "freed" or "backward".
 */
export interface Related {
  file: string | null;
  cell: number | null;
  cell_id: string | null;
  line: number | null;
  source: string;
  column: number | null;
  end_column: number | null;
  function: string | null;
  module: string | null;
  library: LibraryFrame[];
  inside?: PackageLine;
  is_outdated?: boolean;
  role: string;
  label: string;
}
/**
 * One way to cure a finding. `effect` says in a sentence what it does to training.
 */
export interface Fix {
  title: string;
  safety: 'advice' | 'changes-gradients' | 'safe';
  effect: string;
  edits: Edit[];
}
/**
 * Replaces lines [start, stop) by `text`.
 *
 * `original` is what those lines held when traced, and `digest` the SHA-256 of the whole text then.
 */
export interface Edit {
  file: string | null;
  cell: number | null;
  cell_id: string | null;
  start: number;
  stop: number;
  text: string;
  original: string;
  digest: string;
}
/**
 * Nodes in the order they ran. Merged nodes can make cycles. Only older traces have `omitted` any.
 */
export interface Graph {
  nodes: Node[];
  edges: Edge[];
  places: Place[];
  root: number | null;
  omitted: number;
}
/**
 * A forward call, a tensor from outside, or a backward node whose forward was not traced.
 *
 * `progress` tells how far backward got: it "ran" here, "failed" here, had not got here
 * ("pending"), or an earlier backward had "freed" this node. `place` indexes `Graph.places`.
 * `module` is a dotted path. `repeats` above 1 means that so many calls were merged into this one:
 * like calls or, if it is `folded`, different ones that did not fit one by one.
 */
export interface Node {
  id: number;
  kind: 'cut' | 'input' | 'operation' | 'parameter' | 'untraced';
  op: string;
  progress: 'failed' | 'freed' | 'no-gradient' | 'pending' | 'ran';
  name: string | null;
  place: number | null;
  module: string | null;
  step: number | null;
  shape: number[] | null;
  dtype: string | null;
  device: string | null;
  backward: string[];
  saved: SavedTensor[];
  gradient: GradientStats | null;
  nonfinite: boolean;
  repeats: number;
  folded: boolean;
}
/**
 * A tensor that a node keeps for backward. `slot` is PyTorch's name for it, e.g. "mat2".
 */
export interface SavedTensor {
  slot: string;
  name: string | null;
  shape: number[] | null;
  bytes: number | null;
  saved_version: number | null;
  current_version: number | null;
  freed: boolean;
}
/**
 * The gradient that arrived at a node. `norm` is null when it is not finite.
 */
export interface GradientStats {
  norm: number | null;
}
/**
 * A tensor going forward from `source` to `target`.
 *
 * `carrier` names the variable when the edge takes an old graph into a new backward pass.
 * `detached` edges carry values but no gradient.
 */
export interface Edge {
  source: number;
  target: number;
  shape: number[] | null;
  carrier: string | null;
  detached: boolean;
}
/**
 * What happened to one storage and all its views, oldest event first.
 */
export interface Timeline {
  name: string;
  shape: number[] | null;
  events: VersionEvent[];
}
/**
 * One moment in a tensor's life.
 *
 * `version` is the version after the event; for "needed" it is the one that backward expected.
 * `through` names the view that was used, where that is not the timeline's own tensor.
 */
export interface VersionEvent {
  action: 'created' | 'needed' | 'saved' | 'written';
  version: number | null;
  step: number | null;
  place: Place;
  through: string | null;
  conflict: boolean;
  node: number | null;
}
/**
 * One stop on a non-finite value's way from its birth to the damage that it did.
 *
 * Bad data can be noticed in a `batch` that was taken from the tensor called `name`. The counts and `index`
 * are then the batch's, and `first_in_data` is the index of the first bad element in that tensor.
 */
export interface PathStop {
  state: 'born' | 'damaged' | 'healed' | 'passed-on' | 'unchecked';
  phase: 'backward' | 'forward' | 'input' | 'update';
  op: string;
  name: string | null;
  place: Place;
  step: number | null;
  nan: number | null;
  inf: number | null;
  size: number | null;
  index: number[] | null;
  batch: string | null;
  first_in_data: number[] | null;
  operands: Operand[];
  node: number | null;
}
/**
 * A value at the first bad element, as text because JSON has no NaN.
 */
export interface Operand {
  name: string;
  value: string;
}
/**
 * Readings at `steps`, which thin out to one in `stride` as the run grows.
 *
 * `loss` is that of the last objective in each step; `objectives` has each one's own.
 * `reach` is how many steps back the step's gradient went: 0 when it stayed in its own step.
 * A new one of the `routines` begins whenever a step does something else, until there are eight.
 */
export interface History {
  steps: number[];
  loss: (number | 'nonfinite' | null)[];
  reach: number[];
  layers: LayerHistory[];
  stride: number;
  omitted_layers: number;
  objectives: ObjectiveHistory[];
  activation_steps: number[];
  places: Place[];
  routines: Routine[];
}
/**
 * One module's own parameters taken together, with a gradient and an update for each of `History.steps`.
 *
 * Where they were measured, there is a reading for each of `History.activation_steps` of the root mean
 * square of its output, and of the share of units that the `activation` after it leaves dead, or saturated
 * if it `saturates`. `place` indexes `History.places`, and `objective` indexes `History.objectives`.
 */
export interface LayerHistory {
  name: string;
  gradient_norm: (number | 'nonfinite' | null)[];
  update_ratio: (number | 'nonfinite' | null)[];
  activation_scale: (number | 'nonfinite' | null)[];
  dead_share: (number | 'nonfinite' | null)[];
  activation: string | null;
  saturates: boolean;
  parameters: number | null;
  place: number | null;
  objective: number | null;
}
/**
 * What one optimizer descends, and the highest of its learning rates, at `steps` of its own.
 *
 * `spikes` are the steps in which the loss leapt.
 */
export interface ObjectiveHistory {
  name: string | null;
  optimizer: string | null;
  place: Place;
  steps: number[];
  loss: (number | 'nonfinite' | null)[];
  learning_rate: (number | 'nonfinite' | null)[];
  spikes: number[];
}
/**
 * What each step does from `step` on. `discards` are clearings of gradients that no update had used.
 *
 * `place` indexes `History.places`: that of the last discard, or else of the last backward pass.
 */
export interface Routine {
  step: number;
  passes: number;
  updates: number;
  discards: number;
  place: number | null;
}
/**
 * A rule that raised, and was switched off for the rest of the trace.
 */
export interface FailedRule {
  kind: string;
  fault: string;
}
/**
 * `summary` tells how training went. `advice` is for a loss that does not fall, with no cause found.
 *
 * Training `is_unlinked` if many losses went backward, and no update could be linked to any.
 */
export interface Health {
  losses: Loss[];
  summary: Remark[];
  advice: Remark[];
  replica: Replica | null;
  terms: LossTerm[];
  is_unlinked?: boolean;
}
/**
 * What one optimizer descends. `first` and `last` are null if they are not finite.
 */
export interface Loss {
  place: Place;
  name: string | null;
  trend: 'falling' | 'flat' | 'rising' | 'unknown';
  first: number | null;
  last: number | null;
  steps: number;
}
/**
 * A line of the summary. Backticks enclose the user's code.
 */
export interface Remark {
  topic: string;
  text: string;
}
/**
 * A checksum of the parameters that all ranks should share, after some of the steps at `place`.
 */
export interface Replica {
  place: Place;
  names: string[];
  steps: number[];
  checksums: number[];
}
/**
 * A part of a loss in one step, and the norm of the gradient that it gives each layer that gets any.
 */
export interface LossTerm {
  name: string;
  place: Place;
  step: number;
  value: number;
  layers: {
    [k: string]: number;
  };
}
export interface RecordingSummary {
  step: number;
  tensors: TensorSummary[];
}
/**
 * `recording[key]` fetches it. A call's result has the call's `op`, `place` and `module`.
 *
 * `counts` is a histogram of the finite elements, from `low` to `high`, and `bad` has the indices of the
 * first that are not finite. Of several `calls` at one place, it is the first with any, or the last.
 */
export interface TensorSummary {
  key: string;
  shape: number[];
  op: string | null;
  place: Place | null;
  module: string | null;
  calls: number;
  low: number | null;
  high: number | null;
  counts: number[];
  nan: number;
  inf: number;
  bad: number[][];
}
/**
 * Each storage counts once. If torch `ran_out`, it is that moment, and that device comes first.
 *
 * It `is_partial` if the graphs were too large to be walked to their ends.
 */
export interface Memory {
  step: number;
  devices: DeviceMemory[];
  places: Place[];
  ran_out: boolean;
  is_partial: boolean;
}
/**
 * The `total`, split in two ways: by module or variable, and by line and operation.
 */
export interface DeviceMemory {
  device: string;
  total: MemoryRow;
  modules: MemoryRow[];
  lines: MemoryRow[];
}
/**
 * Bytes by use, with those of its children, which are the rows of greater `depth` that follow it.
 *
 * A row that stands for several alike has their sum, and their number as `repeats`. `saved` is what waits
 * for backward, and `other` is buffers, data and results. `place` indexes `Memory.places`.
 * A single layer has its class as its `kind`.
 */
export interface MemoryRow {
  name: string;
  kind: string;
  depth: number;
  repeats: number;
  place: number | null;
  parameters: number;
  gradients: number;
  optimizer: number;
  saved: number;
  other: number;
}
/**
 * Each part is as it was when it first took part in a step. `run` has torch's own settings.
 */
export interface Setup {
  versions: {
    [k: string]: string;
  };
  run: {
    [k: string]: string;
  };
  parts: Part[];
  optimizers: OptimizerSetup[];
}
/**
 * Modules, or loose parameters, that are alike. Each has the norm of its parameters before training.
 */
export interface Part {
  settings: {
    [k: string]: string;
  };
  names: string[];
  norms: (number | null)[];
}
/**
 * `place` is that of its first step.
 */
export interface OptimizerSetup {
  name: string;
  settings: {
    [k: string]: string;
  };
  place: Place;
}
/**
 * Of a deep trace, for comparing it with another. Only gradviz reads the packed parts.
 */
export interface Fingerprints {
  table: string;
  plans: string[];
  steps: StepPrints[];
}
/**
 * `first` is the first real difference, or else the first of rounding, or null if none was seen.
 *
 * `rounding` came before a real one. `limits` say what could not be compared.
 */
export interface ComparisonData {
  a: Run;
  b: Run;
  verdict: string;
  first: Difference | null;
  rounding: Difference | null;
  changes: Change[];
  omitted_changes: number;
  curves: CurvePair[];
  notes: string[];
  limits: string[];
}
export interface Run {
  label: string;
  verdict: string;
}
/**
 * `place` is in B, unless only A has the operation; `other_place` is A's, where that is another line.
 *
 * `size` is about the norm of the difference over that of the values, or null where that has no meaning.
 * `inputs_equal` is null if it is not known. One that `is_rounding` is no larger than rounding makes.
 */
export interface Difference {
  step: number;
  stage: 'forward' | 'gradient' | 'input' | 'parameters' | 'update';
  names: string[];
  place: Place;
  run: 'A' | 'B';
  other_place: Place | null;
  title: string;
  notes: string[];
  size: number | null;
  inputs_equal: boolean | null;
  is_rounding: boolean;
}
/**
 * A setting that `count` modules or the like, of which these are the first `names`, have differently.
 */
export interface Change {
  topic: 'dtype' | 'mode' | 'model' | 'optimizer' | 'run' | 'version';
  names: string[];
  count: number;
  setting: string;
  a: string | null;
  b: string | null;
}
export interface CurvePair {
  title: string;
  is_logarithmic: boolean;
  a: Curve;
  b: Curve;
}
export interface Curve {
  steps: number[];
  values: (number | 'nonfinite' | null)[];
}
