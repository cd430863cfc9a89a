"""GLC against the plain formulation and the PyPI peers, as ratios within one run."""
