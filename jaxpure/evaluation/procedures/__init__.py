"""The ways of running an attack's stages. Each is a small object that the attack loop follows."""
