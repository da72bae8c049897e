"""Recipes, the stage graph, Ray placement and the command line."""
