"""Inference methods: frozen settings that turn a network and data into a posterior."""
