"""How a head chooses among the replicas of a stage."""

from omni_loadbalancer.balancer import LoadBalancer, ReplicaView, RequestView

__all__ = ["LoadBalancer", "ReplicaView", "RequestView"]
