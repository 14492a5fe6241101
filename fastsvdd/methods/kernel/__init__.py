"""The exact kernel methods: ``KernelSVDD``, ``OneClassSVM`` and ``KernelDensity``."""
