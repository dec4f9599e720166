"""Answering requests with a trained model. Nothing here imports Lightning."""

from oomkit.serving.predictor import Predictor, predictor_type

__all__ = ["Predictor", "predictor_type"]
