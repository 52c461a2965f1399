from . import plot as plot
from .attribution.ranking import activations as activations
from .attribution.ranking import attribute as attribute
from .evidence.chance import against_chance as against_chance
from .evidence.knowing import knows as knows
from .evidence.statistics import summarise as summarise
from .facts.corpus import read_corpus as read_corpus
from .facts.fact import Fact as Fact
from .facts.load import load_facts as load_facts
from .facts.load import load_rewrites as load_rewrites
from .facts.rewrite import Rewrite as Rewrite
from .interventions.patching import patch as patch
from .interventions.scaling import ablate as ablate
from .interventions.scaling import amplify as amplify
from .interventions.score import score as score
from .model.load import load_model as load_model
from .model.model import Model as Model
from .pipeline.reporting import Section as Section
from .pipeline.reporting import report as report
from .pipeline.run import Run as Run
from .splitting import splits as splits

__version__: str
