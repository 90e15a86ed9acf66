"""All that gradviz knows about torch functions, by name. Unknown ones get the most careful treatment."""

from gradviz.model.operators import Trait

_ATTENTION = "multi_head_attention_forward scaled_dot_product_attention"
_DISTANCE_LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss gaussian_nll_loss"
_LAYERS = """
    linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d lstm gru
    rnn_tanh rnn_relu lstm_cell gru_cell"""
_PRODUCTS = "mul multiply div divide true_divide"
_UNINITIALISED = "empty empty_like empty_strided new_empty new"

FAMILIES: dict[Trait, str] = {
    Trait.VIEW: """
        view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t T mT H mH
        movedim moveaxis swapaxes swapdims expand expand_as broadcast_to broadcast_tensors narrow select
        getitem split split_with_sizes chunk tensor_split unbind diagonal unfold as_strided ravel meshgrid
        contiguous detach data real imag view_as_real view_as_complex cpu""",
    Trait.COPY: """
        clone deepcopy cat concat concatenate stack hstack vstack repeat repeat_interleave tile flip roll
        rot90 gather index_select masked_select take take_along_dim triu tril embedding float double
        pin_memory _pack_padded_sequence _pad_packed_sequence""",
    Trait.CAST: "to type type_as half bfloat16 float double cuda cpu",
    Trait.BOUNDED: """
        relu relu6 leaky_relu gelu silu elu tanh sigmoid hardtanh hardsigmoid softsign sin cos atan erf abs
        neg sign sgn round floor ceil trunc clamp clamp_min clamp_max clip max min maximum minimum amax
        amin sort topk dropout dropout1d dropout2d dropout3d max_pool1d max_pool2d max_pool3d
        adaptive_avg_pool1d adaptive_avg_pool2d avg_pool2d""",
    Trait.CONSTANT: """
        zeros ones eye arange linspace rand randn randint randperm zero normal uniform bernoulli
        kaiming_uniform zeros_like ones_like rand_like randn_like randint_like new_zeros new_ones""",
    Trait.UNINITIALISED: _UNINITIALISED,
    Trait.COLLECTIVE: """
        all_reduce* all_gather* reduce_scatter* all_to_all* broadcast shard_dim_alltoall irecv""",
    Trait.FILL: "full full_like new_full fill fill_diagonal masked_fill index_fill where setitem pad",
    Trait.FROM_PYTHON: "tensor as_tensor asarray new_tensor",
    Trait.TO_PYTHON: "item tolist numpy array __float__ __int__",
    Trait.SHARES_WITH_NUMPY: "numpy array",
    Trait.SHAPE_ONLY: f"""{_UNINITIALISED}
        zeros_like ones_like rand_like randn_like randint_like full_like new_zeros new_ones new_full""",
    Trait.FIRST_ONLY: "to type_as view_as reshape_as expand_as",
    Trait.SOFTMAX: "softmax log_softmax softmin gumbel_softmax logsumexp",
    Trait.ATTENTION: _ATTENTION,
    Trait.SUM: "add sub rsub subtract neg negative sum mean nansum nanmean",
    Trait.PRODUCT: _PRODUCTS,
    Trait.DIVISION: "div divide true_divide floor_divide addcdiv _foreach_div _foreach_addcdiv",
    Trait.ARITHMETIC: f"add sub rsub subtract neg negative pow {_PRODUCTS}",
    Trait.LAYER: _LAYERS,
    Trait.MIXING: f"""{_LAYERS} {_ATTENTION}
        matmul mm bmm addmm baddbmm einsum dot mv inv inverse solve cholesky""",
    Trait.LOSS: f"""{_DISTANCE_LOSSES}
        cross_entropy nll_loss ctc_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits
        multilabel_soft_margin_loss""",
    Trait.DISTANCE_LOSS: _DISTANCE_LOSSES,
    Trait.ALIGNING_LOSS: "ctc_loss",
    Trait.TAKES_LOG_PROBABILITIES: "nll_loss ctc_loss kl_div",
    Trait.OVERWRITES: "copy",
    Trait.ZEROES: "zero _foreach_zero",
    Trait.WRITES_BY_INDEX: """
        index_copy index_add index_put index_fill index_reduce scatter scatter_add scatter_reduce put
        setitem""",
    Trait.KEEPS_STATISTICS: "batch_norm instance_norm",
    Trait.RENORMS_TABLE: "embedding embedding_bag",
    Trait.UNVERSIONED: "data",
    Trait.SETS_REQUIRES_GRAD: "requires_grad detach",
    Trait.QUERY: """
        dim size numel stride ndimension nelement element_size storage_offset data_ptr untyped_storage
        get_device share_memory _set_grad_enabled _is_view len repr format hash reduce_ex
        setstate dir index __bool__ device _record_function_enter_new _record_function_exit
        _has_compatible_shallow_copy_type""",
    Trait.TENSOR_ATTRIBUTE: "data T mT H mH real imag",
    Trait.REGISTERS_HOOK: "register_hook register_post_accumulate_grad_hook retain_grad",
    Trait.ASSERTS_ON_NAN: "binary_cross_entropy multinomial bernoulli poisson",
    Trait.ADDITION: "add",
    Trait.SUBTRACTION: "sub subtract rsub",
    Trait.NEGATION: "neg negative",
    Trait.MULTIPLICATION: "mul multiply",
    Trait.HAS_DIVISOR: "div divide true_divide reciprocal remainder fmod addcdiv",
    Trait.RECIPROCAL: "reciprocal",
    Trait.NUMBER_OVER_TENSOR: "rdiv",
    Trait.REFLECTED: "rdiv rtruediv rpow rsub rmatmul",
    Trait.POWER: "pow",
    Trait.MAGNITUDE: "pow square abs mul",
    Trait.NEVER_NEGATIVE: """
        abs square sqrt exp relu relu6 sigmoid softmax softplus std var norm linalg_norm *vector_norm
        *dist*""",
    Trait.TOTAL: "sum",
    Trait.MEAN: "mean",
    Trait.MATRIX_PRODUCT: "matmul",
    Trait.LINEAR: "linear",
    Trait.LOG: "log log2 log10 *log1p *xlogy",
    Trait.NATURAL_LOG: "log",
    Trait.LOG_OF_ONE_PLUS: "*log1p",
    Trait.WEIGHTED_LOG: "*xlogy",
    Trait.LOG_DETERMINANT: "logdet",
    Trait.EXPONENTIAL: "exp *expm1",
    Trait.HYPERBOLIC: "sinh cosh",
    Trait.ADDS_EXPONENTIALS: "logsumexp logaddexp",
    Trait.ROOT: "sqrt rsqrt",
    Trait.ARC: "acos asin arccos arcsin atanh arctanh *erfinv",
    Trait.POLAR: "atan2 arctan2 angle hypot",
    Trait.SPREAD: "std var std_mean var_mean cov corrcoef",
    Trait.LENGTH: "*norm* *dist*",
    Trait.UNIT_LENGTH: "normalize cosine_similarity",
    Trait.SPECTRAL: "*eigh eig linalg_eig svd linalg_svd *pinv *eigvalsh svd_lowrank pca_lowrank",
    Trait.SYMMETRIC_SPECTRAL: "*eigh",
    Trait.STEP: "round floor ceil trunc sign sgn floor_divide heaviside",
    Trait.SATURATES: "tanh sigmoid hardsigmoid softsign erf",
    Trait.RECTIFIER: "relu relu6 threshold",
    Trait.PLAIN_RELU: "relu",
    Trait.CLAMP: "clamp* clip* hardtanh*",
    Trait.NORMALISES: "layer_norm cross_entropy normalize",
    Trait.LAYER_NORM: "layer_norm",
    Trait.ROUTES: """
        matmul bmm einsum where max min maximum minimum setitem index_add index_put scatter scatter_add
        lerp""",
    Trait.GIVES_INDICES: "argmax argmin argsort max min topk sort multinomial",
    Trait.DRAWS: "multinomial",
    Trait.DROPOUT: "dropout dropout1d dropout2d dropout3d alpha_dropout",
    Trait.COMPARES: "eq ne pow square abs",
    Trait.CHANNELS_FIRST: "conv* batch_norm instance_norm group_norm *pool*",
    Trait.HAS_FLAT_PARTS: "relu tanh sigmoid",
    Trait.LIKE_RELU: "relu relu6 gelu silu mish hardswish",
    Trait.MAY_DRAW: f"""{_ATTENTION}
        *rand* *dropout* *normal bernoulli multinomial *uniform exponential poisson cauchy geometric binomial
        *gamma *dirichlet gumbel_softmax rrelu fractional* lstm gru rnn_tanh rnn_relu *lowrank""",
    Trait.PICKS_ROWS: "getitem index_select",
    Trait.KEEPS_ORDER: "view reshape flatten unflatten squeeze unsqueeze contiguous clone",
    Trait.BATCH_STATISTICS: "batch_norm",
    Trait.ALONG_AN_AXIS: f"""{_LAYERS} {_ATTENTION}
        softmax log_softmax softmin gumbel_softmax normalize layer_norm group_norm instance_norm rms_norm
        *pool* cumsum""",
    Trait.PADS: "pad",
    Trait.GATHERS: "gather take_along_dim",
    Trait.SIGMOID: "sigmoid",
    Trait.PLAIN_SOFTMAX: "softmax",
    Trait.LOG_SOFTMAX: "log_softmax",
    Trait.SOFTMAX_KERNEL: "*softmax*",
    Trait.GIVES_LOGS: "log_softmax log logsumexp log_sigmoid logsigmoid",
    Trait.TAKES_SCORES: "cross_entropy binary_cross_entropy_with_logits multilabel_soft_margin_loss",
    Trait.TAKES_LABELS: "nll_loss ctc_loss",
    Trait.TAKES_FEATURES: "batch_norm layer_norm matmul",
    Trait.CLASS_LOSS: "cross_entropy nll_loss",
    Trait.CROSS_ENTROPY: "cross_entropy",
    Trait.BINARY_LOSS: "binary_cross_entropy*",
    Trait.DIVERGENCE: "kl_div",
    Trait.JOINS: "stack cat",
    Trait.ASSIGNS_ITEM: "setitem",
    Trait.LOOKS_UP: "embedding",
    Trait.SELECTS: "where masked_fill getitem masked_select nan_to_num",
    Trait.REPLACES_NONFINITE: "nan_to_num",
    Trait.REPEATS_NUMBER: "full full_like new_full",
    Trait.RANDOM: "*rand*",
    Trait.ZEROS: "zeros",
    Trait.EMPTY: "*empty*",
    Trait.DETACHES: "detach data",
    Trait.DEEP_COPY: "deepcopy",
    Trait.FLAG_ONLY: "requires_grad",
    Trait.ADOPTS_STORAGE: "set",
    Trait.ADOPTS_ARRAY: "from_numpy as_tensor asarray",
    Trait.GIVES_NUMBERS: "item tolist float",
    Trait.TO_LIST: "tolist",
    Trait.TO_FLOAT: "float",
    Trait.ALSO_IN_MATH: "exp log sqrt sin cos tan tanh log10 log2 log1p",
    Trait.ONLY_IN_PLACE: "copy fill fill_diagonal random exponential set resize *foreach*",
    Trait.RECURRENT: "lstm gru rnn_tanh rnn_relu",
    Trait.ON_LISTS: "*foreach* _fused_adam* _fused_sgd _fused_adagrad",
}
"""A `*` stands for any run of characters."""

IN_PLACE_DUNDERS = "setitem iand ior ixor ilshift irshift iadd isub imul idiv ipow imod"
SPELLINGS = {"rdiv": "div", "rtruediv": "div", "truediv": "div", "rpow": "pow", "rmatmul": "matmul"}
SIGNS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "matmul": "{} @ {}",
    "pow": "{} ** {}",
    "__rsub__": "{1} - {0}",
    "__rdiv__": "{1} / {0}",
    "__rpow__": "{1} ** {0}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "__eq__": "{} == {}",
}
"""The methods that an exported program writes as Python's signs."""
NODE_NAMES = {"square": "pow", "Mult": "mul", "Assign": "CopySlices"}
"""The backward nodes that functions, and Python's signs and statements, leave under another name."""
DTENSOR_FUNCTIONS = "_FromTorchTensor _ToTorchTensor Redistribute"
"""The custom Functions in which ranks exchange a DTensor's values, or its gradient's."""
FROM_NUMPY = "from_numpy"
"""It cannot be intercepted, so it is looked for in the source."""

SAFE_DERIVATIVES = """
    Add Sub Rsub Mul Neg Addmm Baddbmm Mm Bmm Mv Dot T Transpose Permute View UnsafeView Reshape
    ReshapeAlias Expand Squeeze Unsqueeze Select Slice Split SplitWithSizes UnsafeSplit Unbind Cat
    Stack Clone Alias AsStrided Index Gather Sum Mean Relu LeakyRelu Gelu Silu Tanh Sigmoid Softmax
    LogSoftmax NllLoss MseLoss Convolution Embedding NativeLayerNorm NativeBatchNorm NativeDropout
    SafeSoftmax MaxPool2DWithIndices AvgPool2D MaskedFill Where Clamp MkldnnRnnLayer"""
"""Backward nodes, without their `Backward0`, that give NaN or Inf only by overflow or when given some."""
PRODUCT_NODE, QUOTIENT_NODE, POWER_NODE = "MulBackward0", "DivBackward0", "PowBackward0"


# For fixes: another function or layer that takes the same arguments.
LOG_FORMS = {"softmax": "log_softmax", "Softmax": "LogSoftmax"}
BINARY_FORMS = {"cross_entropy": "binary_cross_entropy_with_logits", "CrossEntropyLoss": "BCEWithLogitsLoss"}
PROBABILITY_FORMS = {
    "binary_cross_entropy_with_logits": "binary_cross_entropy",
    "BCEWithLogitsLoss": "BCELoss",
}
