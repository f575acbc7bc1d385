"""Guards: the catalogue, their prompts, start-up checks, adapters, scoring and what training needs."""
