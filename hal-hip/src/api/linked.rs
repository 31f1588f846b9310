//! The table filled from hip-sys. This file compiles only if our declarations agree with its own.

use super::{Api, types as ours};
use hip_sys::hiprt::{self, *};
use static_assertions::{assert_eq_align, assert_eq_size, const_assert_eq};
use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};
use std::mem::{offset_of, transmute};

/// Here the types' names mean hip-sys's types, so each declaration is checked against its function.
macro_rules! link {
    ($($name:ident($($argument:ty),*);)*) => {
        impl Api {
            #[allow(clippy::missing_transmute_annotations, reason = "the field gives the type")]
            pub(crate) fn linked() -> Self {
                Self {$($name: {
                    let theirs: unsafe extern "C" fn($($argument),*) -> hipError_t = hiprt::$name;
                    // SAFETY: our type of each name is laid out as theirs, with integers for enums.
                    unsafe { transmute(theirs) }
                },)*}
            }
        }
    };
}
super::functions::with_functions!(link);

macro_rules! same_layout {
    ($($name:ident { $($field:ident),* })*) => {$(
        assert_eq_size!(ours::$name, hiprt::$name);
        assert_eq_align!(ours::$name, hiprt::$name);
        $(const_assert_eq!(offset_of!(ours::$name, $field), offset_of!(hiprt::$name, $field));)*
    )*};
}

same_layout! {
    hipMemLocation { type_, id }
    hipMemAllocationProp { type_, requestedHandleType, location, win32HandleMetaData, allocFlags }
    hipMemAccessDesc { location, flags }
    hipMemPoolProps { allocType, handleTypes, location, win32SecurityAttributes, reserved }
    hipDevice_t {} hipDeviceptr_t {} hipEvent_t {} hipFunction_t {} hipGraphExec_t {} hipGraph_t {}
    hipMemGenericAllocationHandle_t {} hipMemPool_t {} hipModule_t {} hipStream_t {}
}

const_assert_eq!(ours::hipEventDisableTiming, hiprt::hipEventDisableTiming);
const_assert_eq!(ours::hipHostMallocMapped, hiprt::hipHostMallocMapped);
const_assert_eq!(ours::hipStreamNonBlocking, hiprt::hipStreamNonBlocking);
