"""Faults that need etcd, root for network namespaces, or a long wait."""
