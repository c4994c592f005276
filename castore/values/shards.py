"""A tensor that several processes have each stored a part of. It loads as one whole tensor."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from castore.storage.content.segments import Placed


class Shard(NamedTuple):
    offsets: list[int]  # of its first item, in the whole
    shape: list[int]
    data: Placed


@dataclass(frozen=True)
class Sharded:
    dtype: str
    shape: list[int]
    shards: list[Shard]

    def describe(self) -> tuple[dict[str, Any], list[Placed]]:
        """Its form, and the buffers that this names."""

        def plain(shard: Shard) -> dict[str, Any]:
            layout = {"dtype": self.dtype, "shape": shard.shape}
            return {"$": "tensor", "layout": layout, "size": len(shard.data)}

        shards = sorted(self.shards, key=lambda shard: shard.offsets)
        buffers = [shard.data for shard in shards]
        if not math.prod(self.shape):
            return {
                "$": "tensor",
                "layout": {"dtype": self.dtype, "shape": self.shape},
                "v": "",
            }, []
        if len(shards) == 1 and shards[0].shape == self.shape:
            return plain(shards[0]), buffers
        layout = {"dtype": self.dtype, "shape": self.shape}
        listed = [[shard.offsets, plain(shard)] for shard in shards]
        return {"$": "sharded", "layout": layout, "v": listed}, buffers


def require_cover(form: dict[str, Any]) -> None:
    held = sum(math.prod(shard["layout"]["shape"]) for _, shard in form["v"])
    if held != math.prod(form["layout"]["shape"]):
        raise ValueError("a tensor whose shards do not add up to it")


def region(tensor: Any, offsets: list[int], shape: list[int]) -> Any:
    for axis, (offset, length) in enumerate(zip(offsets, shape, strict=True)):
        tensor = tensor.narrow(axis, offset, length)
    return tensor
