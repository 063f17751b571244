"""A proven violation of an operator's precondition."""

from dataclasses import dataclass, field
from typing import Literal

from .advice import LimitSource
from .codec import Value
from .origin import Origin
from .picture import Picture
from .site import Site

MAX_VALUES = 32
MAX_POSITIONS = 100

# The quantity that must lie in the valid range.
ValidKind = Literal[
    "index",  # each element, a position in a dimension
    "token",  # each element, a row of an embedding table
    "label",  # each element, a class
    "probability",  # each element
    "weight",  # each element, a sampling weight, which must also be finite
    "nonnegative",  # each element: a rate, a standard deviation, a repeat count or a length
    "offset",  # each element, a position in the input at which a group starts
    "step",  # each element minus the one before it; the position is that of the later one
    "row_total",  # the largest weight of each row, which must be above zero; positions name rows
    "row_sum",  # the sum of each row of weights, in their own dtype; positions name rows
    "mask_total",  # the number of True elements; there is no position
    "total",  # the sum of the elements; there is no position
    "assertion",  # the one element, which must not be zero
    "finite",  # each element of a loss, a gradient, or the result that was the first to hold a NaN or inf
]
# Who saw the values: the recorder, the replay on CPU, the guard, or protection. "raised" is the guard, after PyTorch
# itself had refused the call on the CPU.
EvidenceSource = Literal["recorded", "replayed", "guarded", "protected", "raised"]


@dataclass
class TensorInfo:
    name: str
    shape: list[int]
    dtype: str
    limit_dim: int | None = None  # the dimension whose size is the bound


@dataclass
class Valid:
    """What the operator requires of the checked argument. Both ends are inclusive; None is no limit."""

    kind: ValidKind = "index"
    low: int | float | None = None
    high: int | float | None = None
    ignore: int | None = None  # one more value that is allowed


@dataclass
class Spread:
    """The range of the argument's finite values, apart from the ignored one."""

    minimum: int | float | None = None
    maximum: int | float | None = None
    distinct: int | None = None  # for integers that were seen whole


@dataclass
class Finding:
    op: str  # "aten::nll_loss2d_forward"
    call: str  # what the user called: "cross_entropy"; "index" for x[idx], "index_put" for x[idx] = v
    evidence: EvidenceSource
    site: Site
    bound: int | None = None  # the size an index must stay below
    bad_count: int | None = None  # None when only the extremes were recorded
    bad_values: list[Value] = field(default_factory=list)  # distinct and sorted
    bad_positions: list[list[int]] = field(default_factory=list)  # in the shape the user passed
    tensors: list[TensorInfo] = field(default_factory=list)  # the checked argument first
    origin: Origin | None = None
    valid: Valid = field(default_factory=Valid)
    position_values: list[Value] = field(default_factory=list)  # the value at each of `bad_positions`
    spread: Spread = field(default_factory=Spread)
    device: str | None = None
    runs: int | None = None  # how often this operator had already run with this limit, in this cell or script
    backward: str | None = None  # the autograd node that made the call, such as "IndexPutBackward0"
    frames: list[Site] = field(default_factory=list)  # library frames between `site` and the operator, outermost first
    message: str | None = None  # the text given to torch._assert_async, or what was not finite and when
    unchecked: bool = False  # the GPU does not check this: it reads or writes out of bounds instead
    approximate: bool = False  # it may depend on stand-in weights, or on data taken after the cell began
    limit: LimitSource | None = None
    picture: Picture | None = None

    @property
    def is_guarded(self) -> bool:
        """Says whether the guard made it, which stops any value out of range, on the CPU too."""
        return self.evidence in ("guarded", "raised")

    @property
    def is_nan_stop(self) -> bool:
        """Says whether `%%cudadebug --nan` made it. Its call is `backward` until a replay has named the operator."""
        return self.valid.kind == "finite"
