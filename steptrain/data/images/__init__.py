"""Image files: decoding them, and finding their labels in class folders or map files."""
