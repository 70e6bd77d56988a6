"""From files and frames to cells, before anything is known of what a column means."""
