"""Model files and exported graphs. ``loading.read_model`` opens a model without importing scikit-learn."""
