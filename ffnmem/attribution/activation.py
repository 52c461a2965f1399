"""The activation itself as a score."""

from ffnmem.attribution.scores import Request, Scores
from ffnmem.engine.batches import Batch
from ffnmem.engine.reading import read_site
from ffnmem.model.prompts import Prompt


def activation(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """The mean activation over the positions."""
    sizes = {values: request.activations(values) for values in read_site(batch, request.at, request.site)}
    return [Scores(x, own if request.by_position else own.mean(1, keepdim=True)) for x, own in sizes.items()]
