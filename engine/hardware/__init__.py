"""Devices, card names and driver versions."""
