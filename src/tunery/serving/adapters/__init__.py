"""LoRA adapters: listing, importing, validating and exporting them."""
