"""SGLang logs a plugin's exception and serves on without it, so ours become an exit."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import UserError
from ..settings import FLAG


@contextmanager
def stop_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, UserError):
            traceback.print_exc()
        raise SystemExit(f"{FLAG}: {error}") from None
