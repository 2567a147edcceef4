"""Runs a plan's stages: reads blocks, detects, follows objects, merges them, and keeps a journal."""
