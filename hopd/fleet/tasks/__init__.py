"""What an owner does with tasks: handing them out, scheduling, following up, stopping and removing them."""
