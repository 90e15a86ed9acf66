"""One rule per kind of fault: facts in, findings out."""

from gradviz.kinds.autograd_error import AutogradError
from gradviz.kinds.base import Rule
from gradviz.kinds.graph_cut import GraphCut
from gradviz.kinds.graph_growth import GraphGrowth
from gradviz.kinds.graph_reused import GraphReused
from gradviz.kinds.illegal_inplace import IllegalInplace
from gradviz.kinds.inplace_modified import InplaceModified
from gradviz.kinds.loss_misuse import LossMisuse
from gradviz.kinds.nonfinite import Nonfinite
from gradviz.kinds.not_updated import NotUpdated
from gradviz.kinds.silent_mutation import SilentMutation
from gradviz.kinds.stale_gradient import StaleGradient
from gradviz.kinds.zero_gradient import ZeroGradient

# Rules see each fact in this order, so that a cause is reported before its symptoms.
_RULES: tuple[type[Rule], ...] = (
    InplaceModified,
    GraphReused,
    IllegalInplace,
    LossMisuse,
    SilentMutation,
    Nonfinite,
    GraphCut,
    StaleGradient,
    ZeroGradient,
    NotUpdated,
    GraphGrowth,
    AutogradError,
)
KINDS: dict[str, type[Rule]] = {rule.kind: rule for rule in _RULES}
