"""The demo: a made-up volume, a small U-Net, and a comparison of a dense run with a cascade."""
