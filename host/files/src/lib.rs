//! pagequilt files.
