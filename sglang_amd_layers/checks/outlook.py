"""Released under this path; the code is in `describe.outlook`."""

from ..describe.outlook import Choice, Layer, evidence, outlook

__all__ = ["Choice", "Layer", "evidence", "outlook"]
