"""What clients train and the server evaluates: data, models, local training. Shared by every backend."""
