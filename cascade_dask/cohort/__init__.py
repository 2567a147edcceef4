"""One recipe on many images."""
