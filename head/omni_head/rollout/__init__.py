"""Which pipelines a head serves, in which versions, and how one version takes another's place."""
