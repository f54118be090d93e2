"""SGLang's own kernels, set up as in a server, so that they can be checked and timed beside ours."""
