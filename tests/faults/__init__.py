"""Faults that need etcd, or root for network namespaces."""
