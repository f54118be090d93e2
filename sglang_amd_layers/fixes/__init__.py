"""Repairs of SGLang's faults. Each file says what is wrong upstream, and `tests/upstream` notices when it is mended."""
