"""The `Statistic` protocol. An implementation gets planning, clusters and checkpoints with it."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from streampca.array_types import Array, FloatArray
from streampca.stats.merge_tree import DEFAULT_FAN_IN


class Statistic[State](Protocol):
    """A function of a set of rows, computed as a state that can be merged.

    Implement it as a frozen dataclass that inherits from this class. Instances and states are
    pickled to workers, and a checkpoint identifies the statistic by its ``repr``. No method
    modifies a state, other than ``scratch``. A state is never None.
    """

    @abstractmethod
    def create_state(self, feature_count: int) -> State:
        """The state of no rows: the identity of `merge_states`."""

    @abstractmethod
    def update_state(
        self, state: State, batches: Iterable[WeightedRows], context: UpdateContext
    ) -> State:
        """``state`` with the rows of ``batches`` added."""

    @abstractmethod
    def merge_states(self, left: State, right: State, scratch: State | None, /) -> State:
        """Combine disjoint row sets, associatively.

        ``scratch``, if given, is an operand that may be overwritten. The result may itself become
        ``scratch``, so it must not share memory that a merge overwrites with any other operand.
        """

    @abstractmethod
    def estimate_bytes(self, shape: InputShape, block_rows: int) -> StateBytes:
        """The memory needed, which the planner checks against the budget before reading."""

    @abstractmethod
    def serialize_state(self, state: State) -> SerializedState:
        """The form in which a checkpoint stores ``state``."""

    @abstractmethod
    def deserialize_state(self, serialized: SerializedState) -> State:
        """The inverse of `serialize_state`."""

    def estimate_cost(self, shape: InputShape) -> PassCost:
        """The inherited default suits a few operations for each value."""
        return PassCost(flops_per_row=10.0 * shape.feature_count)


class WeightedRows(NamedTuple):
    """A batch, valid until the next one is requested, which must not be modified."""

    # Shape (n, p): a NumPy array, a CSR array or an array on a device. It may contain NaN:
    # the ``missing`` option is applied by the statistic, not by the reader.
    values: Any
    weights: FloatArray | None = None
    # The label of the source and the index of the first row, for error messages.
    origin: tuple[str, int] = ("", 0)


class UpdateContext(NamedTuple):
    # The number of rows to buffer that the plan has budgeted for. None: no plan.
    block_rows: int | None = None
    # Raises if the pass was cancelled. Call it between long steps within one batch.
    check_cancelled: Callable[[], None] | None = None


class InputShape(NamedTuple):
    """What is known about the input before it is read."""

    # None for a stream, or for Dask blocks of unknown size.
    row_count: int | None
    feature_count: int
    max_batch_rows: int
    itemsize: int
    # The fraction of values that are stored: 1 for dense input.
    density: float
    is_stream: bool
    # Whether the rows are PyTorch or CuPy arrays on a GPU.
    is_on_gpu: bool = False


class StateBytes(NamedTuple):
    """The memory of one state, of one task's buffers, and of the driver's partial merges."""

    state: int
    buffers: int = 0
    # None: that of three states.
    driver: int | None = None
    # The same three sizes on a GPU, if the statistic uses one.
    device: StateBytes | None = None


class SerializedState(NamedTuple):
    """A state as plain arrays and JSON values, so that loading it runs no code."""

    arrays: Mapping[str, Array]
    metadata: Mapping[str, Any] = {}


@dataclass(frozen=True)
class PassCost:
    """What the planner needs to know, apart from memory, in order to size partitions."""

    flops_per_row: float
    max_partition_rows: float = math.inf
    # The preferred block size, if it is not that of the dense kernel.
    block_rows: int | None = None
    # The fan-in of the driver's merge tree.
    merge_fan_in: int = DEFAULT_FAN_IN
