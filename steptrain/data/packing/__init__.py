"""From a user's path to packed shards: recognise the format, decode, check, split and write."""
