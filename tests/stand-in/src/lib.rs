//! A `libamdhip64` and `libcuda` whose two GPUs are mock devices, so that the HALs run with no GPU.
//!
//! Copy the library to `DIR/lib/libamdhip64.so`, then run a program with `ROCM_PATH=DIR` and
//! `PAGEQUILT_STAND_IN` set to a release of `release.rs`, such as `7.2` or `gfx1201`. For CUDA, copy
//! it to `libcuda.so` on the library path and set `cuda`. `wsl`, `integrated`, `no-device` and
//! `broken` are variants of that.
//!
//! If the mock saw a violation, the program prints it and exits with status 70.
//! Tests can use the functions in [`control`] instead. Queued work runs only when it is waited
//! for, or at once with `PAGEQUILT_STAND_IN_LAG=idle`.
//!
//! To the mock's rules it adds the drivers' own: the current device or context, capture modes,
//! HIP's last-error slot and reported granularity, and the form in which a descriptor is imported.
//! It runs no code, so the HALs' kernels are known by name and become the mock's checks, delays
//! and signals.
//!
//! Pointers that are only handles or device addresses are declared as `u64`.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]
#![allow(non_snake_case)]

/// Exports functions, some `as` the CUDA function that has the same signature and needs a current
/// context. A body's failure becomes a code, and stays in the last-error slot.
macro_rules! exports {
    ($(fn $name:ident $(as $cuda:ident)? ($($parameters:tt)*) $body:block)*) => {$(
        exports!(@both $name [$($cuda)?] ($($parameters)*) $body);
    )*};
    (@both $name:ident [$cuda:ident] ($($argument:ident: $type:ty),* $(,)?) $body:block) => {
        exports!(@both $name [] ($($argument: $type),*) $body);
        exports!(@both $cuda [] ($($argument: $type),*) {
            crate::cuda::in_context(|| $name($($argument),*))?
        });
    };
    (@both $name:ident [] ($($argument:ident: $type:ty),* $(,)?) $body:block) => {
        #[unsafe(no_mangle)]
        pub(crate) extern "C" fn $name($($argument: $type),*) -> i32 {
            #[allow(clippy::too_many_arguments)]
            fn body($($argument: $type),*) -> crate::state::Outcome {
                $body;
                Ok(())
            }
            crate::state::answer(body($($argument),*))
        }
    };
}

pub mod control;
mod cuda;
mod device;
mod kernels;
mod memory;
mod release;
mod state;
mod streams;
mod virtual_memory;
