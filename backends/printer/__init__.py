"""What the targets that write Python source share."""
