"""The kernel that numbers the tokens which remain of a padded batch."""
