"""Motion-level rationales (§3.4), written by a vision-language model."""
