"""Result rows that a notebook can show."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_ROWS = 100


class Results(list[dict[str, Any]]):
    """A list of rows, which also converts to a table."""

    def to_pandas(self) -> "pd.DataFrame":
        # pandas takes a second to import.
        import pandas as pd

        return pd.DataFrame(list(self))

    def _repr_html_(self) -> str:
        return self.to_pandas().to_html(escape=True, max_rows=_SHOWN_ROWS, na_rep="")
