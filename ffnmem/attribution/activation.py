"""The activation itself as a score."""

from ffnmem.attribution.scores import Request, Scores
from ffnmem.engine.batches import Batch
from ffnmem.engine.reading import read_site
from ffnmem.model.prompts import Prompt


def activation(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """The mean activation over the positions."""
    return [
        Scores(values, values if request.by_position else values.mean(1, keepdim=True))
        for values in read_site(batch, request.at)
    ]
