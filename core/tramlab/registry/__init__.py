"""Plugin discovery, and the validation, text form and search spaces of settings."""
