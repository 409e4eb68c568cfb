"""The chart, the images and the compose file. Needs root, for mount namespaces."""
