from .facts.fact import Fact as Fact

__version__: str
