"""SGLang's launcher without the hooks whose targets end as in $UNREPAIRED, to show that their fault is still there."""

import os
import runpy

import sglang.launch_server  # noqa: F401

from sglang_amd_layers.plugin import hooks

# Each process that SGLang starts imports this module too.
_apply = hooks.apply
_ENDINGS = tuple(os.environ["UNREPAIRED"].split(","))
hooks.apply = lambda given: _apply([hook for hook in given if not hook.target.endswith(_ENDINGS)])

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
