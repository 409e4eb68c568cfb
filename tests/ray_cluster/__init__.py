"""The Ray launcher, on a real Ray: make test-ray"""
