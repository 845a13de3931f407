"""The order of a target's classes: the declared one, or else sorted."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from errbar.errors import ErrbarError
from errbar.io.text import to_arrow


def get_declared_order(y: Any) -> pd.Index | None:
    """Return the categories of an ordered `Categorical`, Arrow dictionary or Polars `Enum`.

    `y` is a column, or a frame of one column. Any other `y` gives None.
    """
    if type(y).__module__.startswith("polars."):
        y = y.to_pandas()
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        y = y.iloc[:, 0]
    dtype = getattr(y, "dtype", None)
    if isinstance(getattr(dtype, "pyarrow_dtype", None), pa.DictionaryType):
        dtype = to_arrow(pd.Series(y)).to_pandas().dtype
    return dtype.categories if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered else None


def find_classes(labels: ArrayLike, order: pd.Index | None = None) -> np.ndarray:
    """Return the distinct `labels` in `order`, then those that `order` lacks, sorted."""
    values = np.ravel(labels)
    try:
        classes = np.sort(np.array(pd.unique(values), values.dtype))
    except TypeError:
        raise ErrbarError("The class labels mix text with numbers; use one kind.") from None
    if order is None:
        return classes
    ranks = order.get_indexer(pd.Index(classes))
    return classes[np.argsort(np.where(ranks < 0, len(order), ranks), kind="stable")]
