"""What runs in the client: rebuilding a trained model, export and predict."""
