"""Inputs, references and stand-ins for testing the kernels."""
