"""An AITER whose import fails as the real one does on a GPU that it does not know."""

raise RuntimeError("Get GPU arch from rocminfo failed")
