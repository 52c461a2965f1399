from .attribution import ablation_curve as ablation_curve
from .attribution import attribution_map as attribution_map
from .attribution import top_neurons as top_neurons
from .theme import themed as themed
from .tracing import graft_curve as graft_curve
from .tracing import knockout_curve as knockout_curve
from .tracing import trace_map as trace_map
from .tracing import trace_roles as trace_roles
