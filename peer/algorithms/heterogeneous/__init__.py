"""Rules for sites that differ. Each hears all its neighbours: adapt, then combine."""
