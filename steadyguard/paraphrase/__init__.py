"""The models that write paraphrases, and those that judge them."""
