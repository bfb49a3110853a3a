"""Runs the same placed schedules on CUDA buffers. Nothing here touches CUDA until it is used."""
