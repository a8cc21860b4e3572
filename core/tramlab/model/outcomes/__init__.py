"""The outcome types, one module each.

A type consists of the `NodeSpec` that users write, and the `Outcome` that its first fit creates. No
code outside its module branches on a node's type.
"""

from .base import Label, Misspecification, NodeSpec, Outcome, Spec
from .continuous import ContinuousNode
from .nominal import NominalNode
from .ordinal import OrdinalNode

NODE_KINDS: frozendict[str, type[NodeSpec]] = frozendict(
    {node.kind: node for node in (ContinuousNode, OrdinalNode, NominalNode)}
)

__all__ = [
    "NODE_KINDS",
    "ContinuousNode",
    "Label",
    "Misspecification",
    "NodeSpec",
    "NominalNode",
    "OrdinalNode",
    "Outcome",
    "Spec",
]
