"""What the data, the models and the service share. It imports none of them."""
