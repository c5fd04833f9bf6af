"""The door that boxes use. A box is known by its link, so a request names no box and can reach no other."""
