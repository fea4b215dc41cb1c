"""Heads that read several depths of a backbone, and doubt what is strange to them."""
