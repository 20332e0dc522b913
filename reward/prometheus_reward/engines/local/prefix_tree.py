"""Which slot of the key-value pool holds which token of which prefix."""

from collections import OrderedDict
from collections.abc import Iterable

ROOT = -1


class PrefixTree:
    """A tree of token sequences in `capacity` slots. The token that was used longest ago gives up its slot."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # (parent's node, token) -> (node, slot). Node numbers are never used twice, so what hangs below an evicted
        # token can't be reached again and just ages out.
        self._children: OrderedDict[tuple[int, int], tuple[int, int]] = OrderedDict()
        self._nodes = 0

    def extend(self, node: int, tokens: Iterable[int]) -> tuple[int, list[int], int]:
        """Walk down from `node`. Returns the last node, each token's slot, and how many of them were there already."""
        children, slots, known = self._children, [], 0
        for token in tokens:
            edge = (node, token)
            if edge in children:
                children.move_to_end(edge)
                known += 1
            else:
                free = len(children) if len(children) < self.capacity else children.popitem(last=False)[1][1]
                children[edge] = (self._nodes, free)
                self._nodes += 1
            node, slot = children[edge]
            slots.append(slot)
        return node, slots, known
