"""The sampler role on vLLM. Only `engine` and `plugin` import it, and only in an actor that uses it."""
