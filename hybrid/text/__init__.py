"""Text generation from GGUF files and Hugging Face folders. It needs the `text` extra."""
