"""Windows of neighbouring layers."""

from ffnmem.validation import check_count

# Meng et al. and Geva et al. take about ten of GPT-2 XL's 48 layers.
_LAYERS_PER_WINDOW_LAYER = 5


def windows(n_layers: int, width: int | None) -> list[range]:
    """For each layer, the `width` layers around it, cut off at the model's ends.

    An even window has its extra layer below. The default is a fifth of the depth, rounded up.
    """
    if width is None:
        width = -(-n_layers // _LAYERS_PER_WINDOW_LAYER)
    check_count("window", width)
    starts = range(-(width // 2), n_layers - width // 2)
    return [range(max(start, 0), min(start + width, n_layers)) for start in starts]
