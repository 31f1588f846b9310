//! pagequilt's device traits for hip.
