"""Readers of quantized checkpoints, as SGLang's linear methods. Each declares its layer's `WeightFormat`."""
