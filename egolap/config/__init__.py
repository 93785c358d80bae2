"""Settings: their schemas, and how TOML files and overrides fill them."""
