"""Pretrained vision models in Hugging Face's format."""
