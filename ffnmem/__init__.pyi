from .facts.fact import Fact as Fact
from .facts.load import load_facts as load_facts

__version__: str
