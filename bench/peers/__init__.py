"""The systems that Gapless is compared with."""
