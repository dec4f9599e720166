"""A further cure, for any recipe: a contrastive batch whose activations do not fit."""
