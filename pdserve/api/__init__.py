"""The OpenAI and SGLang HTTP surface: schemas, templates, tokenising and detokenising."""
