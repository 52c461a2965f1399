"""The activation itself as a score."""

from ffnmem.attribution.scores import Request, Scores
from ffnmem.model.engine import Batch
from ffnmem.model.prompts import Prompt
from ffnmem.model.reading import read_site


def activation(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """The mean activation over the positions."""
    return [
        Scores(values, values if request.by_position else values.mean(1, keepdim=True))
        for values in read_site(batch, request.at)
    ]
