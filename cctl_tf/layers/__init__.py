"""The Keras layers, and the layout of their inputs."""
