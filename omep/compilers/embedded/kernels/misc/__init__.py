"""Recurrent layers, scans, scatters and transposes."""
