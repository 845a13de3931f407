"""The model file, the registry of the types that it holds, and migrations of old files."""
