"""How a head chooses among the replicas of a stage."""

from omni_loadbalancer.balancer import LoadBalancer
from omni_loadbalancer.views import ReplicaView, RequestView

__all__ = ["LoadBalancer", "ReplicaView", "RequestView"]
