"""Converts the columns of an astropy table to masked arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from astropy.table import Table, represent_mixins_as_columns
from astropy.time import Time, TimeBase
from numpy.typing import NDArray

from pgmcli.data.columns.typed import to_masked_array

NON_ISO_DATE_FORMATS = ("yday", "ymdhms")


def flatten_columns(table: Table) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the columns of `table`, splitting composites: a `SkyCoord` into `name.ra` and `name.dec`."""
    for name, column in table.columns.items():
        if isinstance(column, TimeBase):
            yield name, convert_times(column)
        elif isinstance(column, np.ndarray):
            yield name, to_masked_array(column)
        else:
            components = represent_mixins_as_columns(Table({name: column}, copy=False))
            for component_name, component in components.columns.items():
                array = to_masked_array(component)
                if (mask := components.columns.get(f"{component_name}.mask")) is not None:
                    array = np.ma.array(array, mask=np.asarray(mask))
                yield component_name, array


def convert_times(times: TimeBase) -> NDArray[Any]:
    """Return the values of `times` in its format: for example, numbers for `mjd` and text for `iso`."""
    values = times.iso if isinstance(times, Time) and times.format in NON_ISO_DATE_FORMATS else times.value
    return np.ma.array(np.asarray(values), mask=times.mask)
