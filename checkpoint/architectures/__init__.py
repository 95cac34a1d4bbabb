"""What a model's config and tensor names imply about its layers, and one record for each model family."""
