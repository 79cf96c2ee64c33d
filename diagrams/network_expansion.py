"""One output cumulant of a whole network with a polynomial activation, as a sum of diagrams."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import tracked
from cumulantnet.diagrams import numerics
from cumulantnet.diagrams.composition import (
    LAYER_LETTERS,
    FirstMean,
    Layers,
    network_formula,
    product_count,
)
from cumulantnet.diagrams.diagram import Diagram
from cumulantnet.diagrams.diagram_sum import DiagramSum, Note, circles_legend, cut_notes, input_note
from cumulantnet.diagrams.draw.sketch import Entry
from cumulantnet.diagrams.formulas import (
    Factor,
    Formula,
    polynomial_latex,
    polynomial_text,
)
from cumulantnet.diagrams.sketches import network_entry
from cumulantnet.diagrams.vertex_values import Array


@dataclass(frozen=True, repr=False)
class NetworkExpansion(DiagramSum):
    """That of f(x) = W3 phi(W2 phi(W1 x + b1) + b2) + b3, for a depth of 2."""

    order: int
    activation: str
    depth: int
    diagrams: tuple[Diagram, ...]
    _layers: Layers

    _output = "f"

    @cached_property
    def is_truncated(self) -> bool:
        """Whether diagrams were left out that the stated input has."""
        layers = self._layers
        # One order more between the layers shows whether any were lost there.
        wider = replace(layers, truncation=layers.truncation and layers.truncation + 1, alpha_order=None, budget=None)
        try:
            return product_count(self.order, self.depth, wider) > product_count(self.order, self.depth, layers)
        except CumulantNetError:  # too many to list
            return True

    def evaluate(self, cumulants: Any, model: Any, /, **couplings: float) -> Array:
        """The cumulant as an array (..., outputs, ..., outputs), given those of x. Orders not given are zero.

        `model` is an `nn.Sequential` of `Linear` layers and activations, or a list of pairs (weight, bias). Only
        its weights and biases are read: the activation is the one derived for, with numbers for its couplings.
        """
        values, arrays = numerics.coupling_values(self._layers.family, couplings), self._parameters(model)

        def of_group(given: list[Array]) -> Array:
            if len(given[0]) != arrays["W1"].shape[1]:
                raise CumulantNetError(f"the model has {arrays['W1'].shape[1]} inputs, the cumulants {len(given[0])}")

            def operand(factor: Factor) -> numerics.Operand:
                if isinstance(factor, FirstMean):
                    return arrays["b1"] + arrays["W1"] @ given[0], factor.indices
                if factor.name in arrays:
                    return arrays[factor.name], factor.indices
                return numerics.cumulant_operand(given, factor)

            terms = (
                (diagram.multiplicity, numerics.contracted(self._formula(diagram), self.order, operand, values))
                for diagram in tracked(self.diagrams, "Evaluating")
            )
            return numerics.summed(terms, len(arrays[f"b{self.depth + 1}"]), self.order)

        return numerics.for_each_group(cumulants, max((d.input_order for d in self.diagrams), default=1), of_group)

    def _parameters(self, model: Any) -> dict[str, Array]:
        if hasattr(model, "modules"):
            model = [(each.weight, each.bias) for each in model.modules() if hasattr(each, "in_features")]
        if not isinstance(model, Sequence) or not all(isinstance(p, Sequence) and len(p) == 2 for p in model):
            raise CumulantNetError("the model must be an nn.Sequential, or a list of pairs (weight, bias)")
        if len(model) != self.depth + 1:
            raise CumulantNetError(f"depth {self.depth} needs {self.depth + 1} linear layers, not {len(model)}")
        arrays: dict[str, Array] = {}
        for layer, (weight, bias) in enumerate(model, 1):
            weight = arrays[f"W{layer}"] = numerics.as_array(weight, f"W{layer}")
            if weight.ndim != 2 or (layer > 1 and weight.shape[1] != len(arrays[f"b{layer - 1}"])):
                raise CumulantNetError(f"W{layer} has the shape {weight.shape}, not (its units, the units before it)")
            bias = arrays[f"b{layer}"] = numerics.as_array([0] * len(weight) if bias is None else bias, f"b{layer}")
            if bias.shape != weight.shape[:1]:
                raise CumulantNetError(f"b{layer} has the shape {bias.shape}, but W{layer} has {len(weight)} rows")
        return arrays

    def _formula(self, term: Diagram) -> Formula:
        return network_formula(term, self.depth, self._layers.family)

    def _entry(self, diagram: Diagram) -> Entry:
        return network_entry(diagram, self.depth, self._layers.family)

    def _settings(self) -> dict[str, Any]:
        cuts = {name: getattr(self._layers, name) for name in ("input_order", "truncation", "alpha_order", "budget")}
        return {"order": self.order, "activation": self.activation, "depth": self.depth} | cuts

    def _described(self) -> list[str]:
        layers = self._layers
        cuts = {"truncation": layers.truncation, "alpha order": layers.alpha_order, "budget": layers.budget}
        words = [f"order {self.order}", " ".join(self.activation.split()), f"depth {self.depth}"]
        words.append("any input" if layers.input_order is None else f"input order {layers.input_order}")
        return words + [f"{name} {value}" for name, value in cuts.items() if value is not None]

    def _fields(self, diagram: Diagram, *, all_terms: bool) -> dict[str, Any]:
        terms = {"terms": [".".join(term.factors) for term in diagram.terms()]} if all_terms else {}
        return {"weight": str(diagram.weight), "input_order": diagram.input_order} | terms

    def _notes(self) -> Iterator[Note]:
        layers, network, letters = self._layers, "W1@x + b1", LAYER_LETTERS[: self.depth + 1]
        for layer in range(2, self.depth + 2):
            network = f"W{layer}@phi({network}) + b{layer}"
        yield Note(f"f(x) = {network}; phi(z) = {polynomial_text(layers.family)}", "")
        numbered = ", ".join(f"{letter}1" for letter in letters)
        yield Note(
            f"mu, Sigma, G3, ... are the cumulants of x; numbered indices ({numbered}, ...) are summed",
            "summed over all numbered indices",
            is_drawn=False,
        )
        if layers.input_order is not None:
            yield input_note("x", layers.input_order)
        if self.is_truncated:
            if layers.truncation is not None:
                yield Note("", f"with cumulants up to order ${layers.truncation}$ between layers")
            yield from cut_notes(layers.alpha_order, layers.budget)

    def _legend(self) -> tuple[str, ...]:
        network = rf"$f(x)$ is the output of the network with $\phi(z) =$ {polynomial_latex(self._layers.family)}"
        return network, circles_legend("x"), "units are summed over"
