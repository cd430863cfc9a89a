"""Experiments that span several runs: the paper's tables and figures."""
