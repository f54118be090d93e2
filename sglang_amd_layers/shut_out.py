"""Stops a program that asks for the plugin while SGLang's own variables keep it from loading.

SGLang then runs none of our entry points. So Python runs `watch` as it starts, from `sglang_amd_layers.pth`, and only
where one of those variables is set.
"""

import sys


class _Watch:
    """An import finder that finds nothing. It waits for SGLang's loader, as a program may ask only just before."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name != "sglang.srt.plugins":
            return
        program = getattr(sys.modules["__main__"].__spec__, "name", "")
        # Our commands say so themselves, and a check worker that stopped here would count against its routes.
        if program.startswith(f"{__package__}."):
            return
        from .plugin import stop_if_shut_out

        stop_if_shut_out()


def watch() -> None:
    sys.meta_path.insert(0, _Watch)
