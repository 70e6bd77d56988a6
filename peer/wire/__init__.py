"""Generated stubs, the codec and chunking."""
