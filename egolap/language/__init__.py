"""Motion as text: frames, the grammar, the prompt and tokens."""
