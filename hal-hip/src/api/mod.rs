//! HIP's C interface, as a table of functions that is filled from a library or by the linker.

mod functions;
#[cfg(feature = "link")]
mod linked;
pub(crate) mod types;

use crate::library::Loaded;
use pagequilt_hal_support::OpenError;
use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};
use types::*;

macro_rules! declare {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Api {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) -> hipError_t,)*
        }

        impl Api {
            /// # Safety
            ///
            /// The library's functions have HIP's signatures.
            pub(crate) unsafe fn load(library: &Loaded) -> Result<Self, OpenError> {
                // SAFETY: the caller vouches for the signatures.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}
functions::with_functions!(declare);
