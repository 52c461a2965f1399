from .facts.corpus import read_corpus as read_corpus
from .facts.fact import Fact as Fact
from .facts.load import load_facts as load_facts
from .facts.rewrite import Rewrite as Rewrite

__version__: str
