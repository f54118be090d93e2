"""`sglang-amd gsm8k`, under the path that SGLang's own script had."""

import sys

from sglang_amd_layers.cli.main import app

app(["gsm8k", *sys.argv[1:]], prog_name="sglang-amd")
