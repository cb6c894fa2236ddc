"""GGUF files and Hugging Face folders, as a decoder's settings and stored weights."""
