//! pagequilt runtime.
