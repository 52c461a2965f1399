from .theme import themed as themed
