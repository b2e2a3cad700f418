"""Limits on how much vmend reads. Each is far above what a model of 1T parameters needs."""

MAX_HEADER_BYTES = 100_000_000  # one shard's header; the safetensors library has the same limit
MAX_BYTES_OF_HEADERS = 512 << 20  # over all shards
MAX_TENSORS = 2_000_000  # over all shards
MAX_JSON_BYTES = 256 << 20  # one config, index or other file that is read whole
MAX_JSON_DEPTH = 64
MAX_REGEXES = 5000  # in one config
MAX_REGEX_SECONDS = 1.0  # CPU time for one regex, over all the names that it is tried on
