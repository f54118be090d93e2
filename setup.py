"""Adds the one file that pyproject.toml cannot: a .pth beside the package, in wheels and editable installs alike."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Every Python program in the environment runs this line, so it imports nothing unless one of the variables is set.
START_UP = (
    'import os; (os.environ.get("SGLANG_PLUGINS") or os.environ.get("SGLANG_PLATFORM")) '
    'and __import__("sglang_amd_layers.shut_out").shut_out.watch()\n'
)


class BuildWithPth(build_py):
    def run(self) -> None:
        super().run()
        folder = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "sglang_amd_layers.pth").write_text(START_UP)


setup(cmdclass={"build_py": BuildWithPth})
