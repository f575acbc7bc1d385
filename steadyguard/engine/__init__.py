"""Running a model fast and exactly: loading, tokens, the prefix tree, batching and sampling."""
