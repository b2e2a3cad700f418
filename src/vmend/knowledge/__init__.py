"""Facts about tensor names, model families, vLLM releases and cards. Each is written once, here."""
