"""The small network that calibration teaches to imitate a last stage."""
