"""The core of tramlab: the TRAM-DAG model, and the interface for optimizers that fit it."""

from .data.batches import Batch
from .errors import FitWarning, PluginWarning, TramlabError, UnsupportedError
from .flow import CausalFlowDAG
from .model.outcomes import ContinuousNode, NominalNode, OrdinalNode, Spec
from .model.terms import CS, LS, I, Term
from .optim.adapter import TorchOptimizer
from .optim.convex import ConvexForm, Hinges, InputBlock, Point
from .optim.curvature import Curvature
from .optim.problem import NodeInfo, Problem
from .optim.recipes import MinibatchOptimizer, Optimizer, Progress, Recipe, Scheduler, Stepper
from .registry.discovery import plugins
from .registry.hooks import hookimpl
from .registry.spaces import Choice, LogUniform, Uniform
from .results import FitResult, NodeResult, Status, Work
from .training.loop import Training

__all__ = [
    "CS",
    "LS",
    "Batch",
    "CausalFlowDAG",
    "Choice",
    "ContinuousNode",
    "ConvexForm",
    "Curvature",
    "FitResult",
    "FitWarning",
    "Hinges",
    "I",
    "InputBlock",
    "LogUniform",
    "MinibatchOptimizer",
    "NodeInfo",
    "NodeResult",
    "NominalNode",
    "Optimizer",
    "OrdinalNode",
    "PluginWarning",
    "Point",
    "Problem",
    "Progress",
    "Recipe",
    "Scheduler",
    "Spec",
    "Status",
    "Stepper",
    "Term",
    "TorchOptimizer",
    "Training",
    "TramlabError",
    "Uniform",
    "UnsupportedError",
    "Work",
    "hookimpl",
    "plugins",
]
