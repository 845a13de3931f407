"""Inputs that cannot be split by row, such as the nodes and edges of a graph."""

import copy
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node, tree_leaves


class GraphInputs:
    """The arguments of one call of a module whose outputs depend on each other's inputs.

    errbar treats it as a single row: it is never split, shuffled or joined with another batch.

    Args:
        values: The inputs: a tensor, or a tuple or dict of them.
        template: An object, such as a PyTorch Geometric `Data`, that the module receives with
            the dict `values` as its attributes. By default None: it receives `values`.
    """

    shape = (1,)

    def __init__(self, values: Any, template: Any = None) -> None:
        self.values, self.template = values, template

    def __len__(self) -> int:
        return 1

    def __getitem__(self, rows: Any) -> Self:
        return self

    def __iter__(self) -> Any:
        return iter((self,))

    def unwrap_values(self) -> Any:
        """Return the inputs in the form in which the user passed them."""
        if self.template is None:
            return self.values
        graph = copy.copy(self.template)
        for name, value in self.values.items():
            setattr(graph, name, value)
        return graph


def _rebuild_graph(children: Iterable[Any], template: Any) -> GraphInputs:
    return GraphInputs(next(iter(children)), template)


register_pytree_node(GraphInputs, lambda graph: ([graph.values], graph.template), _rebuild_graph)


def is_graph_object(value: object) -> bool:
    """Return whether `value` has the interface of a PyTorch Geometric `Data` or `Batch`."""
    return hasattr(value, "edge_index") and hasattr(value, "to_dict")


def has_graph_structure(inputs: Any) -> bool:
    """Return whether `inputs` hold a sparse matrix, or edges (2, edges) beside other rows."""
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
    if any(tensor.layout != torch.strided for tensor in tensors):
        return True
    has_edge_list = any(t.ndim == 2 and len(t) == 2 and not t.is_floating_point() for t in tensors)
    return has_edge_list and len({tensor.shape[:1] for tensor in tensors}) > 1
