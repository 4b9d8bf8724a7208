"""The base models that tenants may use: their entries, their sources and their files."""
