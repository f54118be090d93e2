"""Makes speculative decoding cheap: a draft in 4 bits, n-grams looked up on the GPU, and drafts of the best length."""
