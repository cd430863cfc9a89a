"""Datasets: a reader for each format yields clips, and `ClipDataset` turns clips into samples."""
