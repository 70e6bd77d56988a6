"""Readers that turn tables and arrays into clean rows, and the ways to share them out."""
