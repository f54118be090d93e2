"""SGLang's router and expert layers."""
