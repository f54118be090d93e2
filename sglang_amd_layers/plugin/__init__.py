"""SGLang's two entry points."""

import os
import sys

from ..errors import UserError
from ..server.keys import hide_from_ps
from ..settings import DESCRIBING, ENABLE, FLAG, switch
from .stopping import stop_on_failure


def is_requested() -> bool:
    """SGLang picks its platform before it parses arguments, so the flag is read here and passed on as the variable."""
    if FLAG in sys.argv:
        os.environ[ENABLE] = "1"
    return bool(switch(ENABLE))


def stop_if_shut_out() -> None:
    with stop_on_failure():
        if is_requested():
            from ..hardware.environment import shut_out_problem

            if problem := shut_out_problem():
                raise UserError(problem)


def activate_platform() -> str | None:
    """Runs when SGLang first asks for its platform, before the imports that fail without AITER or sgl_kernel."""
    with stop_on_failure():
        if not is_requested():
            return None
        hide_from_ps()
        from . import early, loading

        if not os.environ.get(DESCRIBING):
            loading.arrange()
        return early.prepare_process()


def register() -> None:
    """Runs in the launcher before it parses arguments, and in each process that it starts."""
    with stop_on_failure():
        from . import flag

        flag.add()
        if is_requested():
            from ..fixes.requests import batching
            from . import early, hooks, locking, orphans

            early.prepare_process()
            hooks.install()
            locking.arrange()
            hooks.apply([orphans.HOOK])
            # After the layers' hooks, since one of these imports a model.
            if "sglang.srt.managers.scheduler" in sys.modules:
                hooks.apply(batching.HOOKS)
