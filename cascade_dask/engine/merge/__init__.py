"""Joins the foreground of all blocks into objects, through a tree of tasks."""
