"""Between text and token ids: tokenizers, chat templates, and the formats of tool calls."""
