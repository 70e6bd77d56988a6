"""Network folders, credentials and deployment files."""
