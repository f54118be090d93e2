name: ROCm accuracy
# Not on pull requests: a self-hosted runner must not run a stranger's code.
on:
  push:
    branches: [main]
  workflow_dispatch:
permissions:
  contents: read
concurrency: rocm
jobs:
  validate:
    # The runner's python3 must have a ROCm build of torch and torchvision.
    runs-on: [self-hosted, linux, rocm]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - run: python3 -c 'import torch; assert torch.version.hip and torch.cuda.is_available()'
      - run: scripts/setup.sh
      - run: .venv/bin/sglang-amd doctor --model Qwen/Qwen3-8B
      - run: .venv/bin/pytest tests/ops tests/test_routing.py
      - run: scripts/validate_qwen3_8b.sh --output amd-validation
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: qwen3-8b-validation
          path: amd-validation
