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
    # The runner's python3 must have a ROCm build of torch and torchvision. For Qwen3-8B in transformers, the host
    # needs 31 GiB of free memory.
    runs-on: [self-hosted, linux, rocm]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - run: python3 -c 'import torch; assert torch.version.hip and torch.cuda.is_available()'
      - run: scripts/setup.sh
      - name: Pick a model that this card holds
        run: |
          .venv/bin/sglang-amd explain --model Qwen/Qwen3-8B --json >"$RUNNER_TEMP/verdict.json"
          python3 - "$RUNNER_TEMP/verdict.json" >>"$GITHUB_ENV" <<'END'
          import json, sys
          too_large = json.load(open(sys.argv[1]))["verdict"]["fits"] is False
          print("MODEL=Qwen/Qwen3-1.7B" if too_large else "MODEL=Qwen/Qwen3-8B")
          END
      - name: Fail if a default route is disabled
        run: .venv/bin/sglang-amd doctor --strict --model "$MODEL"
      - name: Test the ops, and hold the AITER double to the real one
        run: .venv/bin/pytest tests/ops tests/routing/test_routing.py
      - if: env.MODEL == 'Qwen/Qwen3-8B'
        run: scripts/validate_qwen3_8b.sh --output amd-validation
      - if: env.MODEL != 'Qwen/Qwen3-8B'
        run: .venv/bin/sglang-amd validate "$MODEL" --output amd-validation
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: validation
          path: amd-validation
