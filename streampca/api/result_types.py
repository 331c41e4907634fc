"""The array types that the model's methods return.

The aliases are evaluated lazily, so `inspect.signature` works without importing xarray or Dask.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import dask.array as da
    import xarray as xr


class DeviceArray(Protocol):
    """A PyTorch tensor or a CuPy array."""

    @property
    def __cuda_array_interface__(self) -> Any: ...


type NumPyResult = NDArray[np.floating]
# An input of one of these types gives a result of the same type.
type PreservedArray = da.Array | DeviceArray
type LabeledSource = xr.DataArray | xr.Dataset | Sequence[xr.DataArray | xr.Dataset]
type DataArray = xr.DataArray
type Dataset = xr.Dataset
type ArrayResult = NumPyResult | PreservedArray | DataArray
