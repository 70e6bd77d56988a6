"""Totals: arrays that add over sites, in coordinates that do not depend on the site."""
