"""Which devices the policy loads onto."""


class Placement:
    """A mixin for TRL's online trainers."""
