"""As much of vLLM as SGLang finds in an image that holds both."""
