"""The host's HTTP side: access checks, the app's HTTP triggers, and Durable's management API."""
