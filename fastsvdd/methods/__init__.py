"""One folder for each method, and the pretrained vision models that two of them share."""
