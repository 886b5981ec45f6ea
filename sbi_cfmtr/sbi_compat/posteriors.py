"""sbi's unexported base classes of posteriors and potentials."""

from sbi.inference.posteriors import VectorFieldPosteriorParameters
from sbi.inference.posteriors.base_posterior import NeuralPosterior
from sbi.inference.potentials.base_potential import BasePotential, resolve_track_gradients

__all__ = [
    "BasePotential",
    "NeuralPosterior",
    "VectorFieldPosteriorParameters",
    "resolve_track_gradients",
]
