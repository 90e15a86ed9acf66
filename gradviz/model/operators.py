"""The description of a torch function. `gradviz.operators` has the table that fills it in."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import final


class Trait(IntEnum):
    """Something that is known of an operator."""

    # What it does with values.
    VIEW = auto()
    COPY = auto()
    CAST = auto()
    BOUNDED = auto()
    """Its result is finite if its operands are."""
    CONSTANT = auto()
    UNINITIALISED = auto()
    COLLECTIVE = auto()
    """Other ranks are still filling its result when it returns."""
    FILL = auto()
    """It puts a number that the user gave into a tensor."""
    FROM_PYTHON = auto()
    TO_PYTHON = auto()
    SHARES_WITH_NUMPY = auto()
    SHAPE_ONLY = auto()
    """Its operands lend it their shape, and none of their values."""
    FIRST_ONLY = auto()
    """Only its first operand's values reach the result."""

    # What it computes.
    SOFTMAX = auto()
    ATTENTION = auto()
    SUM = auto()
    PRODUCT = auto()
    DIVISION = auto()
    ARITHMETIC = auto()
    LAYER = auto()
    MIXING = auto()
    """An element of its result depends on many of its operands' elements."""
    LOSS = auto()
    DISTANCE_LOSS = auto()
    ALIGNING_LOSS = auto()
    TAKES_LOG_PROBABILITIES = auto()

    # How it writes.
    OVERWRITES = auto()
    """The old values of its target do not matter."""
    ZEROES = auto()
    WRITES_BY_INDEX = auto()
    KEEPS_STATISTICS = auto()
    RENORMS_TABLE = auto()
    """With `max_norm`, it writes to its second operand."""
    UNVERSIONED = auto()
    """Writes through its result leave no mark that backward checks."""
    SETS_REQUIRES_GRAD = auto()
    """In place, it changes nothing else."""

    # Calls and attributes that compute nothing.
    QUERY = auto()
    TENSOR_ATTRIBUTE = auto()
    REGISTERS_HOOK = auto()
    ASSERTS_ON_NAN = auto()

    # Arithmetic, for rules and fixes that recognise a formula.
    ADDITION = auto()
    SUBTRACTION = auto()
    NEGATION = auto()
    MULTIPLICATION = auto()
    HAS_DIVISOR = auto()
    RECIPROCAL = auto()
    NUMBER_OVER_TENSOR = auto()
    REFLECTED = auto()
    """Its tensor stands to the right of the sign."""
    POWER = auto()
    MAGNITUDE = auto()
    """Given one tensor alone, it can make an error out of a difference."""
    NEVER_NEGATIVE = auto()
    TOTAL = auto()
    MEAN = auto()
    MATRIX_PRODUCT = auto()
    LINEAR = auto()

    # Functions that are not defined, or have no slope, everywhere.
    LOG = auto()
    NATURAL_LOG = auto()
    LOG_OF_ONE_PLUS = auto()
    WEIGHTED_LOG = auto()
    LOG_DETERMINANT = auto()
    EXPONENTIAL = auto()
    HYPERBOLIC = auto()
    ADDS_EXPONENTIALS = auto()
    ROOT = auto()
    ARC = auto()
    POLAR = auto()
    SPREAD = auto()
    LENGTH = auto()
    UNIT_LENGTH = auto()
    SPECTRAL = auto()
    SYMMETRIC_SPECTRAL = auto()

    # Functions whose slope can be 0.
    STEP = auto()
    SATURATES = auto()
    RECTIFIER = auto()
    PLAIN_RELU = auto()
    CLAMP = auto()
    NORMALISES = auto()
    LAYER_NORM = auto()
    ROUTES = auto()
    """The whole gradient can go to one of its operands."""
    GIVES_INDICES = auto()
    DRAWS = auto()

    # What depends on the mode, or on the layout.
    DROPOUT = auto()
    COMPARES = auto()
    """It can set a result against the right answer."""
    CHANNELS_FIRST = auto()
    HAS_FLAT_PARTS = auto()
    LIKE_RELU = auto()
    """It passes what is well above 0, and next to nothing of what is well below."""

    # For deep traces.
    MAY_DRAW = auto()
    """It may draw random numbers."""
    PICKS_ROWS = auto()
    KEEPS_ORDER = auto()
    """It leaves the elements in their order."""
    BATCH_STATISTICS = auto()
    ALONG_AN_AXIS = auto()
    """It treats one axis as a sequence or as features, and is not meant for that of the batch."""
    PADS = auto()
    GATHERS = auto()

    # Probabilities, and what losses take.
    SIGMOID = auto()
    PLAIN_SOFTMAX = auto()
    LOG_SOFTMAX = auto()
    SOFTMAX_KERNEL = auto()
    GIVES_LOGS = auto()
    TAKES_SCORES = auto()
    TAKES_LABELS = auto()
    TAKES_FEATURES = auto()
    CLASS_LOSS = auto()
    CROSS_ENTROPY = auto()
    BINARY_LOSS = auto()
    DIVERGENCE = auto()

    # Where values come from and go.
    JOINS = auto()
    ASSIGNS_ITEM = auto()
    LOOKS_UP = auto()
    SELECTS = auto()
    REPLACES_NONFINITE = auto()
    REPEATS_NUMBER = auto()
    RANDOM = auto()
    ZEROS = auto()
    EMPTY = auto()
    DETACHES = auto()
    DEEP_COPY = auto()
    FLAG_ONLY = auto()
    """It sets `requires_grad` to what it is given."""
    ADOPTS_STORAGE = auto()
    ADOPTS_ARRAY = auto()
    GIVES_NUMBERS = auto()
    """In source, where `float` is Python's own."""
    TO_LIST = auto()
    TO_FLOAT = auto()
    ALSO_IN_MATH = auto()
    ONLY_IN_PLACE = auto()
    RECURRENT = auto()
    ON_LISTS = auto()
    """It does the same for each position in its lists."""
    CUSTOM = auto()
    """A subclass of `torch.autograd.Function`."""


@final
@dataclass(frozen=True, slots=True, eq=False)
class Operator:
    """A torch function. `name` is for display, and `family` is the same for all its spellings.

    `operands` is how many leading arguments pass on their values, or None for all of them.
    The other flags follow from `traits`, and are kept apart because every call reads them.
    """

    name: str
    family: str
    traits: frozenset[Trait] = frozenset()
    in_place: bool = False
    creates_nonfinite: bool = False
    operands: int | None = None
    fills: bool = False
    view: bool = False
    is_loss: bool = False
    has_flat_parts: bool = False

    def has(self, *traits: Trait) -> bool:
        """Whether it has any of these."""
        return not self.traits.isdisjoint(traits)
