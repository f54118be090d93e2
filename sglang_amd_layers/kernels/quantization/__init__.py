"""The weight formats. Each kind of code has one file, which serves the GEMV, the GEMM and the experts alike.

Such a file has `dequantize` in torch, `pack` if its codes are packed, and three Triton functions. W is the weight's
`Constant`, and `n`, [BLOCK_N, 1], its rows.

- `dot_vector` multiplies with plain multiply-adds. `runs` is [BLOCK_N, runs, 16 bytes] of codes, `k` is
  [rows * runs, 1] and says where each run's inputs start in `x`, and `scales` and `offsets` point at each run's.
  It gives [rows, BLOCK_N, runs], which may be the file's VECTOR_GAIN too small.
  The integers' `dot_pairs` does the same with RDNA's packed dot product.
- `load_tile` gives the weights [BLOCK_N, BLOCK_K] from `start` on, scaled and rounded once.
- `dot_tile` multiplies the bare codes of such a tile on the matrix unit, and scales the sums, which costs AMD less.
  Each of its slices lies within one group. It gives [SLICES, BLOCK_N, rows].

`blocks` has several planes of codes and of scales, and says what its `dot_vector` takes instead.
"""
