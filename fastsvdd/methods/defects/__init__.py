"""Defects in photographs of parts: each patch is compared with the patches of good ones."""
