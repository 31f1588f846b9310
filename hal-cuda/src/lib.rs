//! pagequilt's device traits for cuda.
