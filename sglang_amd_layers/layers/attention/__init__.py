"""SGLang's attention backends and the steps around them."""
