"""How ``DeepSVDD`` and ``FastSVDD`` prepare a table. docs/tables.md gives the reasoning."""
