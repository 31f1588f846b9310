//! pagequilt cli.
