"""Lets a result be a DataFrame, and show as one in a notebook."""

from __future__ import annotations

import html
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


class Tabular(ABC):
    """A result that is mainly a table."""

    @abstractmethod
    def _table(self) -> dict[str, Any]:
        """The arguments of `pandas.DataFrame`."""

    def _caption(self) -> str:
        return ""

    def frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(**self._table())

    def _repr_html_(self) -> str:
        # Without MathJax, a label such as $5 to $9 stays text.
        table = self.frame().to_html(max_rows=30, classes="tex2jax_ignore mathjax_ignore")
        return f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(self._caption())}</p>{table}'
