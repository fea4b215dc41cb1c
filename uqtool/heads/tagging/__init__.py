"""The head that tags words, and gives each entity its chance of being exactly right."""
