"""The API client, the cache, Events and metrics."""
