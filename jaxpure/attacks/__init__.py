"""One file for each attack, and the gradients that they follow."""
