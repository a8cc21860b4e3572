"""One node of the flow, as a torch module."""

import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import TramlabError
from .architecture import Architecture
from .conditional import ConditionalDistribution
from .encoding import NodeEncoder
from .main_effects import MainEffects
from .networks import NetworkShape
from .outcomes import Label, NodeSpec, Spec
from .terms import Term, TermRole, group_by_network


@dataclass(frozen=True, eq=False)
class OptimumCertificate:
    """The result of the optimality test, for the coefficient table. Fields are model file keys."""

    weights: np.ndarray  # The certificate is valid only for these weights.
    information: np.ndarray  # Observed; `ls` weights first, without increments at their bound.
    separated: list[int]  # Indices of the features whose weights have no finite optimum.
    # Set for the penalized optimum of an additive node, and valid only for these main effects.
    # `information` is then that of the `ls` weights alone, with all others marginalized out.
    main_effects_checksum: int | None = None

    def is_valid_for(self, weights: np.ndarray, effects: MainEffects) -> bool:
        """Return whether the certificate belongs to a node with `weights` and main `effects`."""
        checksum = self.main_effects_checksum
        return np.array_equal(self.weights, weights) and (
            checksum is None or checksum == compute_checksum(effects)
        )


def compute_checksum(effects: MainEffects) -> int:
    """Return a checksum of the knots and values of `effects`, which survives a model file."""
    arrays = (array for effect in effects.values() for array in (effect.knots, effect.values))
    return zlib.crc32(
        b"".join(array.astype("<f8").tobytes() for array in arrays if array is not None)
    )


class LinearFeature(NamedTuple):
    """The feature of one linear weight: a numeric parent, or the indicator of a parent's level."""

    parent: str
    level: Label | None

    def __str__(self) -> str:
        return self.parent if self.level is None else f"{self.parent}={self.level}"


class Node(nn.Module):
    """A node's flat weight vector, and the encoder from its first fit."""

    def __init__(self, name: str, spec: Spec, seed: int) -> None:
        super().__init__()
        self.name = name
        self.spec = spec[name]
        self.terms = group_by_network(self.spec.terms)
        self.architecture = _build_architecture(self.spec, self.terms, spec)
        self._seed = seed
        self.weights = nn.Parameter(self.make_initial_weights())
        self.encoder: NodeEncoder | None = None
        self.certificate: OptimumCertificate | None = None
        self.column_names = (name, *self.spec.parents)
        self.linear_features = [
            LinearFeature(parent, level)
            for parent, edge in self.spec.parents.items()
            if edge == TermRole.LINEAR_SHIFT
            for level in spec[parent].feature_labels
        ]
        self._conditional: ConditionalDistribution | None = None

    def make_initial_weights(self) -> Tensor:
        """Return the weights before any fit, seeded by the flow's seed and the node's name."""
        seed = (self._seed, hash_node_name(self.name))
        return torch.from_numpy(self.architecture.make_initial_weights(seed))

    @property
    def has_trained_networks(self) -> bool:
        """Whether some network's output layer is neither zero nor at its initial weights."""
        if self.spec.classical:
            return False
        weights = torch.stack((self.weights.detach(), self.make_initial_weights().to(self.weights)))
        output_weights = (
            layers[-1].weight
            for term, layers in zip(self.terms, self.architecture.make_views(weights))
            if term.role is not TermRole.LINEAR_SHIFT
        )
        return any(
            current.any() and not torch.equal(current, initial)
            for current, initial in output_weights
        )

    def set_encoder(self, encoder: NodeEncoder | None) -> None:
        """Set `encoder`, and switch the architecture to the transform of its outcome."""
        self.encoder = encoder
        if encoder is not None:
            self.architecture = self.architecture.with_transform(encoder.outcome.transform)

    @property
    def fitted_encoder(self) -> NodeEncoder:
        """The encoder. Access raises `TramlabError` if the node has not been fitted."""
        if self.encoder is None:
            raise TramlabError(
                f"Node {self.name!r} has not been fitted. Call fit or fit_classical first."
            )
        return self.encoder

    @property
    def increasing_shift_sign(self) -> float:
        """The sign of a shift that makes higher values more likely."""
        return -self.architecture.transform.head.shift_sign

    def format_feature_names(self, indices: Iterable[int]) -> str:
        """Return the comma-separated names of the linear features at `indices`."""
        return ", ".join(str(self.linear_features[index]) for index in indices)

    def get_conditional(self) -> ConditionalDistribution:
        """Return the conditional distribution, cached until the weights or encoder change."""
        weights, encoder = self.weights, self.fitted_encoder
        if not (self._conditional and self._conditional.is_built_from(encoder, weights)):
            self._conditional = ConditionalDistribution(self.architecture, encoder, weights)
        return self._conditional

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_conditional": None}

    def get_extra_state(self) -> Tensor:
        """Return the encoder and certificate as a tensor of JSON bytes.

        Every checkpoint format can store such a tensor, and dtype casts leave it unchanged.
        """
        encoder = self.encoder and self.encoder.get_state()
        certificate = self.certificate and asdict(self.certificate)
        return to_json_tensor([encoder, certificate])

    def set_extra_state(self, state: Tensor) -> None:
        """Restore the encoder and certificate from the output of `get_extra_state`."""
        encoder, certificate = from_json_tensor(state)
        self.set_encoder(encoder and NodeEncoder.from_state(self.spec, encoder))
        self.certificate = certificate and OptimumCertificate(
            weights=np.array(certificate["weights"]),
            information=np.array(certificate["information"]),
            separated=certificate["separated"],
            main_effects_checksum=certificate.get("main_effects_checksum"),
        )


def to_json_tensor(content: object) -> Tensor:
    """Serialize `content` to a uint8 tensor of JSON. Arrays become lists."""
    text = json.dumps(content, default=np.ndarray.tolist)
    return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)


def from_json_tensor(tensor: Tensor) -> Any:
    """Deserialize the output of `to_json_tensor`."""
    return json.loads(tensor.cpu().numpy().tobytes())


def hash_node_name(name: str) -> int:
    """Return a stable seed for `name`, so that a node's fit does not depend on other nodes."""
    return zlib.crc32(name.encode())


def _build_architecture(node: NodeSpec, terms: Sequence[Term], spec: Spec) -> Architecture:
    """Return the architecture of `node`, with one network for each of `terms`."""
    transform = node.make_transform()
    networks: list[NetworkShape] = []
    for term in terms:
        input_count = sum(len(spec[parent].feature_labels) for parent in term.parents)
        match term.role:
            case TermRole.INTERCEPT:
                widths = (input_count, *(node.ci_hidden if input_count else ()), transform.size)
            case TermRole.LINEAR_SHIFT:
                widths = (input_count, 1)
            case TermRole.COMPLEX_SHIFT:
                widths = (input_count, *node.cs_hidden, 1)
        # A second output bias would be aliased with that of the first intercept.
        networks.append(NetworkShape.from_widths(term.role, widths, output_bias=not networks))
    return Architecture(transform, tuple(networks), node.activation)
