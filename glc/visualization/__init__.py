"""Drawing on frames, and Matplotlib plots."""
