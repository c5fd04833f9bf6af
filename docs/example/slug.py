def slug(title):
    """Returns the part of a URL that stands for an article's title."""
    return title.lower().replace(" ", "-")
