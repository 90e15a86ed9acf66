"""How training went."""

from typing import Literal

Trend = Literal["falling", "flat", "rising", "unknown"]
