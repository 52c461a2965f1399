from .attribution import ablation_curve as ablation_curve
from .attribution import attribution_map as attribution_map
from .attribution import top_neurons as top_neurons
from .theme import themed as themed
