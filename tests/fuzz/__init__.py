"""The bias fuzzer: random graphs, each of which must be right or refused. See docs/development.md."""
