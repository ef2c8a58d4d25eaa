"""What is known of pretrained encoders before they are loaded: which suit some data, and how each is to be used."""
