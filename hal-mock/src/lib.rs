//! pagequilt's device traits for mock.
