//! pagequilt tests.
