"""The learner: a LoRA adapter in training, its losses, and the fused forward pass."""
