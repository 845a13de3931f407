"""Conversion of fitted networks to the formats of other libraries."""
