"""Numbers as the reports word them."""

from typing import Any

# Short names for ParaRel's Wikidata properties.
RELATIONS = {
    "P19": "birthplace",
    "P20": "place of death",
    "P27": "citizenship",
    "P30": "continent",
    "P36": "capital",
    "P37": "official language",
    "P39": "position held",
    "P47": "border with",
    "P101": "field of work",
    "P103": "native language",
    "P106": "occupation",
    "P108": "employer",
    "P127": "owner",
    "P131": "region",
    "P136": "genre",
    "P138": "named after",
    "P140": "religion",
    "P159": "headquarters",
    "P176": "manufacturer",
    "P178": "developer",
    "P190": "twin city",
    "P264": "record label",
    "P276": "location",
    "P279": "subclass of",
    "P361": "part of",
    "P364": "language of a film",
    "P407": "language of a work",
    "P413": "playing position",
    "P449": "broadcaster",
    "P463": "member of",
    "P495": "country of origin",
    "P530": "diplomatic ties",
    "P740": "founded in",
    "P937": "workplace",
    "P1303": "instrument",
    "P1376": "capital of",
    "P1412": "language spoken",
    "P17": "country",
}


def spread(row: Any, form: str = ".2f") -> str:
    """A row of `summarise`, as "1.20 (0.81 to 1.73)". An interval of no width is left out."""
    mean, low, high = (row[name] for name in ("mean", "low", "high"))
    return f"{mean:{form}}" if low == high else f"{mean:{form}} ({low:{form}} to {high:{form}})"
